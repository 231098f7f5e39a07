"""The command line. Heavy modules are imported by the command that needs them, so `--help` is quick."""

import gc
import signal
import sys
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from stillhouse.errors import InterruptionError, StillhouseError
from stillhouse.recipe import load_recipe
from stillhouse.telemetry import log

if TYPE_CHECKING:
    from stillhouse.runs.run import Run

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


def _open(path: Path, overrides: list[str] | None) -> "Run":
    recipe = load_recipe(path, overrides or ())
    gc.disable()  # What the imports make lives for good, so searching it for garbage only slows the start.
    from stillhouse.models.hardware import tune_process
    from stillhouse.models.loading import quieten_libraries
    from stillhouse.runs.run import Run

    gc.freeze()
    gc.enable()
    quieten_libraries()
    tune_process()
    return Run(recipe)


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
    opened = _open(recipe, overrides)
    from stillhouse_jobs.check import check

    check(opened)


@app.command()
def collect(recipe: RecipePath, overrides: Overrides = None) -> None:
    """Store the teacher's traces of the training rows."""
    opened = _open(recipe, overrides)
    from stillhouse_jobs.collect import collect

    collect(opened)


@app.command()
def train(recipe: RecipePath, overrides: Overrides = None) -> None:
    """Train and export the model, continuing from the newest checkpoint."""
    opened = _open(recipe, overrides)
    from stillhouse_jobs.train import train

    train(opened)


@app.command()
def evaluate(
    recipe: RecipePath,
    model: Annotated[str | None, typer.Option(help="Score this hub name, folder or s3:// address instead.")] = None,
    overrides: Overrides = None,
) -> None:
    """Score the base model, the trained one and the teacher, and write the report."""
    opened = _open(recipe, overrides)
    from stillhouse_jobs.evaluate import evaluate

    evaluate(opened, str(Path(model).resolve()) if model and Path(model).is_dir() else model)


@app.command()
def run(recipe: RecipePath, overrides: Overrides = None) -> None:
    """Run every job that the recipe needs, in order."""
    opened = _open(recipe, overrides)
    from stillhouse_jobs.pipeline import run_all

    run_all(opened)


@app.command()
def status(recipe: RecipePath, overrides: Overrides = None) -> None:
    """Show where the run stands."""
    from stillhouse.runs.folder import RunFolder
    from stillhouse.store import locate
    from stillhouse_jobs.status import status

    settings = load_recipe(recipe, overrides or ())
    if "{inputs}" in settings.name:  # Only the data and the model can tell which run that is.
        status(settings, _open(recipe, overrides).folder)
    else:
        status(settings, RunFolder(locate(settings.store), settings.name))


def _terminate(number: int, _: object) -> None:
    raise InterruptionError("Stopped by SIGTERM. Run again to continue.", 128 + number)


def main() -> None:
    signal.signal(signal.SIGTERM, _terminate)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    warnings.filterwarnings("ignore", module="PIL")  # Unusable pictures are reported by row.
    try:
        app()
    except StillhouseError as error:
        log(f"Error: {error}", style="red")
        sys.exit(error.exit_code)
