"""One answer from a promoted model, a run's model or any other."""

from pathlib import Path

from stillhouse.errors import InputError
from stillhouse.inference import Assistant
from stillhouse.models.hardware import out_of_memory_advice
from stillhouse.recipe import Recipe
from stillhouse_jobs.output import say


def predict(
    model: Recipe | str, question: str, images: list[str], audios: list[str], system: str | None, max_new_tokens: int
) -> None:
    for option, paths in {"--image": images, "--audio": audios}.items():
        for path in (path for path in paths if "://" not in path and not Path(path).is_file()):
            raise InputError(f"{option}: {path} does not exist.")
    with out_of_memory_advice("The model needs a larger device."):
        say(Assistant(model).answer(question, images, audios, system, max_new_tokens))
