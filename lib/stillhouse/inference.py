"""A trained model in a Python program."""

import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from stillhouse.data.formats import parse_row
from stillhouse.data.formats.cells import as_text
from stillhouse.data.images import Picture
from stillhouse.data.media import Places
from stillhouse.data.robots.lerobot import robot_turns
from stillhouse.data.robots.motion import Motion, Values, width_of
from stillhouse.data.sample import Sample
from stillhouse.errors import InputError
from stillhouse.models.embedding import exported_settings
from stillhouse.models.generation import generate
from stillhouse.models.policy.acting import act
from stillhouse.recipe import Recipe
from stillhouse.recipe.data import Source
from stillhouse.runs.named import find_named, load_named
from stillhouse.store import LocalPath
from stillhouse.telemetry import counted, warn


class Assistant:
    """Answers questions about pictures and sounds, as `evaluate` does."""

    def __init__(self, model: Recipe | str | Path, audio_seconds: float | None = None) -> None:
        """A model's or a run's folder, a promoted name's, or a name on the hub. Folders may be on S3."""
        heard = model.data.model_dump(include={"track", "audio_seconds"}) if isinstance(model, Recipe) else {}
        self._source = Source(path="row", **heard | ({"audio_seconds": audio_seconds} if audio_seconds else {}))
        self._pretrained = find_named(str(model) if isinstance(model, Path) else model)
        if exported_settings(self._pretrained.files):
            raise InputError(f"{self._pretrained.files.path} gives vectors, not answers. Use `stillhouse embed`.")
        self._model = load_named(self._pretrained)

    def answer(
        self,
        question: str,
        images: Any = (),
        audios: Any = (),
        system: str | None = None,
        max_new_tokens: int = 1024,
    ) -> str:
        """A picture is a path, bytes, a PIL image or an RGB array; a sound a path, bytes or {array, sampling_rate}."""
        row = {"question": question, "system": system, "images": _plain(images), "audios": _plain(audios)}
        return self.continue_row({field: cell for field, cell in row.items() if cell != []}, max_new_tokens)

    def continue_row(self, row: dict[str, Any], max_new_tokens: int = 1024) -> str:
        """The reply to a row in any format for conversations, such as a chat or a step of a search."""
        renderer, here = self._pretrained.renderer, LocalPath(Path.cwd())
        sample = parse_row(
            _plain(row), self._source, here, hints=False, answers=False, channels=self._pretrained.channels
        )
        [completion] = generate(self._model, [renderer.render(sample).prompt()], max_new_tokens)
        if not completion.finished:
            warn(f"The answer was cut off after {counted(len(completion.ids), 'token')}.")
        return renderer.decode(completion.ids).strip()


class Policy:
    """Maps what a robot observes to its next actions, as `evaluate` does."""

    def __init__(self, model: Recipe | str | Path, robot: str | None = None) -> None:
        """`robot` names one of the data sets that it was trained on. It is needed if there were several."""
        pretrained = find_named(str(model) if isinstance(model, Path) else model)
        if not pretrained.design:
            raise InputError(f"{pretrained.files.path} is no policy. Train it with objective.kind action.")
        fleet = pretrained.design.fleet
        if robot not in fleet.robots and (robot or len(fleet.robots) > 1):
            raise InputError(f"Name the robot: one of {', '.join(fleet.robots)}.")
        self.robot = robot or next(iter(fleet.robots))
        self.body = fleet.member(self.robot).body
        """Its `cameras`, and the groups of its `state` and its `action` in their order."""
        self._model = load_named(pretrained)

    def act(self, images: Mapping[str, Any], state: Any, instruction: str, seed: int = 0) -> Values:
        """Steps by degrees of freedom, in the robot's units.

        `images` has a picture for each camera: a PIL image, an RGB array of bytes, a path or a file's bytes.
        """
        cameras, width = self.body.cameras, width_of(self.body.state)
        if not isinstance(images, Mapping) or set(images) != set(cameras):
            raise InputError(f"{self.robot} needs a dict with a picture from each of {list(cameras)}.")
        try:
            values = np.asarray(state, np.float32).reshape(width)
        except (TypeError, ValueError) as error:
            raise InputError(f"The state must be one list of {width} numbers: {dict(self.body.state)}.") from error
        if np.isinf(values).any():
            raise InputError("The state is infinite. Only NaN stands for a missing value.")
        pictures = {camera: _picture(images[camera]) for camera in cameras}
        turns = robot_turns(pictures, as_text(instruction, "instruction"))
        motion = Motion(self.robot, self.body, values, np.zeros((0, width_of(self.body.action)), np.float32))
        return act(self._model, [Sample(turns, motion=motion)], seed)[0]


def _picture(image: Any) -> Picture:
    if not isinstance(content := _plain(image), str | bytes):
        raise InputError("A picture must be a PIL image, an array of height by width by RGB, a path or a file's bytes.")
    return Picture(Places(LocalPath(Path.cwd())).content(content))


def _plain(value: Any) -> Any:
    """As a file would hold it."""
    if isinstance(value, dict):
        return {key: item if key == "array" else _plain(item) for key, item in value.items()}
    if isinstance(value, np.ndarray) and value.ndim == 3:
        if value.dtype != np.uint8 or value.shape[2] != 3:
            raise InputError(f"A picture must be height by width by RGB in uint8, not {value.shape} in {value.dtype}.")
        value = Image.fromarray(value)
    if isinstance(value, Image.Image):
        value.save(content := io.BytesIO(), "PNG", compress_level=0, exif=value.getexif())
        return content.getvalue()
    if isinstance(value, list | tuple | np.ndarray):
        return value.tolist() if isinstance(value, np.ndarray) else list(map(_plain, value))
    return str(value) if isinstance(value, Path) else value
