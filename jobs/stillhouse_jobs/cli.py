"""The command line. Heavy modules are imported by the command that needs them, so `--help` is quick."""

import sys
import traceback
import warnings
from pathlib import Path
from typing import Annotated

import typer

from stillhouse.cluster import Api
from stillhouse.errors import InputError, StillhouseError
from stillhouse.ranks import signals
from stillhouse.recipe import Recipe, load_recipe
from stillhouse.recipe.cluster import Job
from stillhouse.telemetry import counted, log, logs_json, show_error
from stillhouse_jobs.startup import load_libraries, open_run, start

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
ModelName = Annotated[str, typer.Argument(help="A recipe, STORE/models/NAME, STORE/runs/NAME or any model.")]
ApiOption = Annotated[Api, typer.Option(help="Kubeflow's PyTorchJob or TrainJob, or an Indexed Job.")]
Processes = Annotated[
    str | None,
    typer.Option("--nproc", metavar="N", help="Processes on this node, or gpu for one on each GPU. By default 1."),
]


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        typer.echo(version("stillhouse"))
        raise typer.Exit


@app.callback()
def options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None: ...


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
def diagnose(
    recipe: RecipePath,
    rows: Annotated[int, typer.Option(min=1, help="Training rows with hints to look at.")] = 128,
    overrides: Overrides = None,
) -> None:
    """Measure how far the hints move the teacher, before spending on training."""
    opened = open_run(load_recipe(recipe, overrides or ()))
    from stillhouse_jobs.diagnose import diagnose

    diagnose(opened, rows)


@app.command()
def collect(recipe: RecipePath, overrides: Overrides = None, nproc: Processes = None) -> None:
    """Store the teacher's traces, mine hard negatives, or fit the normalisers of robots."""
    start("collect", load_recipe(recipe, overrides or ()), nproc)


@app.command()
def train(recipe: RecipePath, overrides: Overrides = None, nproc: Processes = None) -> None:
    """Train and export the model, continuing from the newest checkpoint."""
    start("train", load_recipe(recipe, overrides or ()), nproc)


@app.command()
def evaluate(
    recipe: RecipePath,
    model: Annotated[str | None, typer.Option(help="Score this hub name, folder or s3:// address instead.")] = None,
    overrides: Overrides = None,
    nproc: Processes = None,
) -> None:
    """Score the base model, the trained one and the teacher, and write the report."""
    given = str(Path(model).resolve()) if model and Path(model).is_dir() else model
    start("evaluate", load_recipe(recipe, overrides or ()), nproc, given)


@app.command()
def run(recipe: RecipePath, overrides: Overrides = None, nproc: Processes = None) -> None:
    """Run every job that the recipe needs, in order."""
    start("run", load_recipe(recipe, overrides or ()), nproc)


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


@app.command()
def manifests(
    recipe: RecipePath,
    job: Annotated[Job | None, typer.Option(help="By default, every job that the recipe needs.")] = None,
    api: ApiOption = "pytorchjob",
    driver: Annotated[bool, typer.Option("--driver", help="Instead, a Job that runs them in order.")] = False,
    overrides: Overrides = None,
) -> None:
    """Print the Kubernetes objects that run the jobs."""
    from stillhouse_jobs.manifests import manifests

    manifests(load_recipe(recipe, overrides or ()), job, api, driver)


@app.command()
def submit(
    recipe: RecipePath,
    api: ApiOption = "pytorchjob",
    delete: Annotated[bool, typer.Option("--delete", help="Remove the run's cluster objects, not its data.")] = False,
    summary: Annotated[Path | None, typer.Option(help="Append the report to this file, as Markdown.")] = None,
    overrides: Overrides = None,
) -> None:
    """Run the jobs in order on a cluster, and follow them."""
    from stillhouse_jobs.submit import remove, submit

    settings = load_recipe(recipe, overrides or ())
    remove(settings) if delete else submit(settings, api, summary)


@app.command()
def upload(
    path: Annotated[Path, typer.Argument(help="A file, or a folder of data or of a model.", show_default=False)],
    uri: Annotated[str, typer.Argument(help="What it becomes: s3://bucket/key.", show_default=False)],
) -> None:
    """Copy local data or a model into the object store."""
    from stillhouse.store import locate
    from stillhouse.store.copying import copy_in

    if not uri.startswith("s3://"):
        raise InputError("URI is an address such as s3://bucket/data/charts.")
    sizes = copy_in(path, target := locate(uri), into=uri.endswith("/") or uri.count("/") == 2)
    log(f"Uploaded {counted(len(sizes), 'file')}, {sum(sizes) / 1e6:,.1f} MB, to {target}.")


@app.command()
def rollback(
    recipe: RecipePath,
    to: Annotated[str | None, typer.Option(metavar="RUN", help="By default, the one that was replaced.")] = None,
    overrides: Overrides = None,
) -> None:
    """Point evaluate.promote_to at a model that was promoted before."""
    from stillhouse_jobs.rollback import rollback

    rollback(load_recipe(recipe, overrides or ()), to)


@app.command()
def predict(
    model: ModelName,
    question: Annotated[str, typer.Option("--question", "-q", show_default=False)],
    image: Annotated[list[str] | None, typer.Option("--image", "-i", help="A path or s3://. Repeatable.")] = None,
    audio: Annotated[list[str] | None, typer.Option("--audio", "-a", help="A path or s3://. Repeatable.")] = None,
    system: str | None = None,
    max_new_tokens: Annotated[int, typer.Option(min=1)] = 1024,
    overrides: Overrides = None,
) -> None:
    """Answer a question with the promoted model, or a run's."""
    named = _named(model, overrides)
    from stillhouse_jobs.predict import predict

    predict(named, question, image or [], audio or [], system, max_new_tokens)


@app.command()
def embed(
    model: ModelName,
    data: Annotated[str, typer.Argument(help="A file, a folder or a glob; local or s3://.", show_default=False)],
    output: Annotated[str, typer.Argument(help="The Parquet file to write; local or s3://.", show_default=False)],
    column: Annotated[
        list[str] | None,
        typer.Option("--column", "-c", metavar="FIELD=COLUMN", help="Such as query=caption. Repeatable."),
    ] = None,
    prompt: Annotated[str | None, typer.Option(help="The instruction for queries that have none.")] = None,
    overrides: Overrides = None,
) -> None:
    """Write each row's query and target as vectors, with a model that was trained for retrieval."""
    if not all("=" in each for each in column or ()):
        raise InputError("--column takes our field and the file's column, such as query=caption or target=image.")
    named = _named(model, overrides)
    from stillhouse_jobs.embed import embed

    embed(named, data, output, dict(each.split("=", 1) for each in column or ()), prompt)


def _named(model: str, overrides: list[str] | None) -> Recipe | str:
    named = load_recipe(Path(model), overrides or ()) if model.endswith((".yaml", ".yml")) else model
    load_libraries()
    return named


def main() -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    warnings.filterwarnings("ignore", module="PIL")  # Unusable pictures are reported by row.
    warnings.filterwarnings("ignore", "Passing `min_pixels`")  # Qwen's processor says so of its own settings.
    try:
        with signals.handled():
            app()
    except StillhouseError as error:
        show_error(error)
        sys.exit(error.exit_code)
    except Exception:
        if not logs_json():
            raise
        show_error(traceback.format_exc())
        sys.exit(1)
