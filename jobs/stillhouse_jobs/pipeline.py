"""Every job that a recipe needs, in order."""

from stillhouse.runs.run import Run
from stillhouse_jobs.collect import collect
from stillhouse_jobs.evaluate import evaluate
from stillhouse_jobs.train import train


def run_all(run: Run) -> None:
    # Whatever would stop a later job is found before the first one spends anything.
    run.usable(run.train_data)
    run.history.require_unchanged()
    if run.recipe.data.eval:
        run.usable(run.eval_data)

    if run.recipe.collects and not run.is_trained:
        collect(run)
    train(run)
    if run.recipe.data.eval:
        evaluate(run)
