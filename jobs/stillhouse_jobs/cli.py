"""The command line. Heavy modules are imported by the command that needs them, so `--help` is quick."""

import signal
import sys
import warnings
from pathlib import Path
from typing import Annotated

import typer

from stillhouse.errors import InterruptionError, StillhouseError
from stillhouse.recipe import load_recipe
from stillhouse.telemetry import log, show_error
from stillhouse_jobs.startup import open_run, start

app = typer.Typer(
    help="Post-train multimodal models: collect teacher traces, train, evaluate.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

RecipePath = Annotated[Path, typer.Argument(help="The recipe's YAML file.", show_default=False)]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a setting, such as train.lr=1e-4. Repeatable."),
]
Processes = Annotated[
    str | None,
    typer.Option("--nproc", metavar="N", help="Processes on this node, or gpu for one on each GPU. By default 1."),
]


@app.command()
def demo(
    folder: Annotated[Path, typer.Argument(metavar="DIR")] = Path("stillhouse-demo"),
    overrides: Overrides = None,
) -> None:
    """Draw a small data set and write a recipe in DIR, then run it."""
    from stillhouse_jobs.demo import prepare_demo

    recipe = prepare_demo(folder)
    log(f"Running {recipe}.")
    run(recipe, overrides)


@app.command()
def check(recipe: RecipePath, overrides: Overrides = None) -> None:
    """Check the recipe, the store and every row, without loading weights."""
    opened = open_run(load_recipe(recipe, overrides or ()))
    from stillhouse_jobs.check import check

    check(opened)


@app.command()
def collect(recipe: RecipePath, overrides: Overrides = None, nproc: Processes = None) -> None:
    """Store the teacher's traces of the training rows."""
    start("collect.collect", load_recipe(recipe, overrides or ()), nproc)


@app.command()
def train(recipe: RecipePath, overrides: Overrides = None, nproc: Processes = None) -> None:
    """Train and export the model, continuing from the newest checkpoint."""
    start("train.train", load_recipe(recipe, overrides or ()), nproc)


@app.command()
def evaluate(
    recipe: RecipePath,
    model: Annotated[str | None, typer.Option(help="Score this hub name, folder or s3:// address instead.")] = None,
    overrides: Overrides = None,
    nproc: Processes = None,
) -> None:
    """Score the base model, the trained one and the teacher, and write the report."""
    given = str(Path(model).resolve()) if model and Path(model).is_dir() else model
    start("evaluate.evaluate", load_recipe(recipe, overrides or ()), nproc, given)


@app.command()
def run(recipe: RecipePath, overrides: Overrides = None, nproc: Processes = None) -> None:
    """Run every job that the recipe needs, in order."""
    start("pipeline.run_all", load_recipe(recipe, overrides or ()), nproc)


@app.command()
def status(recipe: RecipePath, overrides: Overrides = None) -> None:
    """Show where the run stands."""
    from stillhouse.runs.folder import RunFolder
    from stillhouse.store import locate
    from stillhouse_jobs.status import status

    settings = load_recipe(recipe, overrides or ())
    if "{inputs}" in settings.name:  # Only the data and the model can tell which run that is.
        status(settings, open_run(settings).folder)
    else:
        status(settings, RunFolder(locate(settings.store), settings.name))


def _terminate(number: int, _: object) -> None:
    signal.signal(number, signal.SIG_IGN)  # Launchers repeat theirs.
    raise InterruptionError("Stopped by SIGTERM. Run again to continue.", 128 + number)


def main() -> None:
    signal.signal(signal.SIGTERM, _terminate)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    warnings.filterwarnings("ignore", module="PIL")  # Unusable pictures are reported by row.
    try:
        app()
    except StillhouseError as error:
        show_error(error)
        sys.exit(error.exit_code)
