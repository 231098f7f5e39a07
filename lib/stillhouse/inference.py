"""A trained model in a Python program."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from stillhouse.data.formats import parse_row
from stillhouse.errors import InputError
from stillhouse.models.embedding import exported_settings
from stillhouse.models.generation import generate
from stillhouse.recipe import Recipe
from stillhouse.recipe.schema import Source
from stillhouse.runs.named import find_named, load_named
from stillhouse.store import LocalPath
from stillhouse.telemetry import warn


class Assistant:
    """Answers questions about pictures and sounds, as `evaluate` does."""

    def __init__(self, model: Recipe | str | Path) -> None:
        """A model's or a run's folder, a promoted name's, or a name on the hub. Folders may be on S3."""
        self._pretrained = find_named(str(model) if isinstance(model, Path) else model)
        if exported_settings(self._pretrained.files):
            raise InputError(f"{self._pretrained.files.path} gives vectors, not answers. Use `stillhouse embed`.")
        self._model = load_named(self._pretrained)

    def answer(
        self,
        question: str,
        images: Sequence[Any] = (),
        audios: Sequence[Any] = (),
        system: str | None = None,
        max_new_tokens: int = 1024,
    ) -> str:
        """Each picture or sound is a path or bytes."""
        media = {"images": images, "audios": audios}
        row = {field: _cells(values) for field, values in media.items() if values}
        return self.continue_row(row | {"question": question, "system": system}, max_new_tokens)

    def continue_row(self, row: dict[str, Any], max_new_tokens: int = 1024) -> str:
        """The reply to a row in any format for conversations, such as a chat or a step of a search."""
        renderer, here = self._pretrained.renderer, LocalPath(Path.cwd())
        sample = parse_row(
            row, Source(path="row"), here, hints=False, answers=False, channels=self._pretrained.channels
        )
        [completion] = generate(self._model, [renderer.render(sample).prompt()], max_new_tokens)
        if not completion.finished:
            warn(f"The answer was cut off after {len(completion.ids):,} tokens.")
        return renderer.decode(completion.ids).strip()


def _cells(values: Any) -> list[Any]:
    items = [values] if isinstance(values, str | bytes | Path) else values
    return [str(item) if isinstance(item, Path) else item for item in items]
