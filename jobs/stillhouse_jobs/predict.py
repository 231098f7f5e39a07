"""One answer from a promoted model, a run's model or any other."""

from pathlib import Path

from stillhouse.data.formats import parse_row
from stillhouse.errors import InputError
from stillhouse.models.embedding import exported_settings
from stillhouse.models.generation import generate
from stillhouse.recipe import Recipe
from stillhouse.recipe.schema import Source
from stillhouse.store import LocalPath
from stillhouse.telemetry import warn
from stillhouse_jobs.named import find_named, load_named
from stillhouse_jobs.output import say


def predict(model: Recipe | str, question: str, images: list[str], system: str | None, max_new_tokens: int) -> None:
    pretrained = find_named(model)
    if exported_settings(pretrained.files):
        raise InputError(f"{pretrained.files.path} gives vectors, not answers. Use `stillhouse embed`.")
    for image in (image for image in images if "://" not in image and not Path(image).is_file()):
        raise InputError(f"--image: {image} does not exist.")
    row = {"images": images or None, "question": question, "system": system, "answer": "?"}
    sample = parse_row(row, Source(path="unused"), LocalPath(Path.cwd()), hints=False)
    prompt = pretrained.renderer.render(sample).prompt()

    with load_named(pretrained) as loaded:
        [completion] = generate(loaded, [prompt], max_new_tokens)
    say(pretrained.renderer.decode(completion.ids).strip())
    if not completion.finished:
        warn("The answer was cut off. Raise --max-new-tokens.")
