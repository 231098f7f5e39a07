"""The model that a command line or a program names: a promoted one, a run's or any other."""

import re
from pathlib import Path
from typing import Any

from stillhouse.errors import InputError
from stillhouse.evaluation.promotion import Promotions
from stillhouse.models.cache import FeatureCache
from stillhouse.models.files import cache_folder, find_model
from stillhouse.models.hardware import native_precision, pick_device
from stillhouse.models.loading import Pretrained
from stillhouse.models.model import Model
from stillhouse.recipe import Recipe
from stillhouse.runs.folder import RunFolder
from stillhouse.runs.run import Run
from stillhouse.store import LocalPath, StorePath, locate
from stillhouse.store.publishing import is_published
from stillhouse.telemetry import log


def find_named(model: Recipe | str) -> Pretrained:
    return Pretrained(find_model(_of_recipe(model) if isinstance(model, Recipe) else _at(model), None, "MODEL"), {})


def load_named(pretrained: Pretrained) -> Model:
    """As `evaluate` scored it: an export is saved in the precision of its run."""
    path = pretrained.files.path
    exported = ("://" in path or Path(path).is_absolute()) and is_published(locate(path))
    saved_in: Any = str(pretrained.family.config.dtype).removeprefix("torch.")
    precision = saved_in if exported else native_precision(pick_device())
    return pretrained.load(precision, FeatureCache(LocalPath(cache_folder()), gigabytes=0))


def _of_recipe(recipe: Recipe) -> str:
    if recipe.evaluate.promote_to:
        return _promoted(locate(recipe.store), recipe.evaluate.promote_to)
    return _trained(Run(recipe).folder)


def _at(address: str) -> str:
    """A promoted name's folder or pointer, a run's folder, a model's folder or a hub name."""
    if "://" not in address and re.fullmatch(r"\w[^/]*(/[^/]+)?", address) and not Path(address).exists():
        return address
    place = locate(address if "://" in address else str(Path(address).resolve()))
    if place.parent.name == "models" and not any(place.list()):
        return _promoted(place.parent.parent, place.name)
    place = place.parent if place.name == "current.json" else place
    if (place / "current.json").exists():
        return _promoted(place.parent.parent, place.name)
    if (place / "recipe.yaml").exists() and place.parent.name == "runs":
        return _trained(RunFolder(place.parent.parent, place.name))
    return str(place)


def _promoted(store: StorePath, name: str) -> str:
    if not (current := Promotions(store, name).current):
        raise InputError(f"Nothing has been promoted to {name}. Name a run's folder instead: {store}/runs/<name>.")
    log(f"Using {current['run']}, which is promoted to {name}.")
    return str(store / current["model"])


def _trained(folder: RunFolder) -> str:
    if not folder.is_trained:
        raise InputError(f"{folder.model} holds no trained model. Run `stillhouse train` first.")
    return str(folder.model)
