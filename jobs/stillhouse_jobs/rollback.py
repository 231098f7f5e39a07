"""Moving the pointer back to a model that was promoted before."""

from stillhouse.errors import InputError
from stillhouse.evaluation.promotion import Promotions
from stillhouse.models.files import find_model
from stillhouse.recipe import Recipe
from stillhouse.store import locate
from stillhouse.store.publishing import is_published
from stillhouse_jobs.output import say


def rollback(recipe: Recipe, run: str | None) -> None:
    if not (name := recipe.evaluate.promote_to):
        raise InputError("The recipe has no evaluate.promote_to, so there is nothing to roll back.")
    store = locate(recipe.store)
    promotions = Promotions(store, name)
    target = promotions.rollback_target(run)
    if not is_published(store / target["model"]):
        raise InputError(f"{store / target['model']} is gone. Name another run with --to.")
    weights = find_model(str(store / target["model"]), None, "The model").digest(store / "index/models")
    if target.get("weights", weights) != weights:
        raise InputError(f"{store / target['model']} is no longer the model that was promoted. Name another with --to.")
    if promotions.history[-1]["run"] != target["run"] and not promotions.roll_back(target):
        raise InputError(f"{name} was moved meanwhile, so nothing was rolled back. See `stillhouse status`.")
    say(f"{name} is now {target['run']}.")
