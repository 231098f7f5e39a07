"""runs/<name>/recipe.yaml: what a run was started with, and the refusal to continue it with anything else."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import yaml

from stillhouse.digests import digest
from stillhouse.errors import InputError, MissingError
from stillhouse.recipe import Recipe, parse_recipe
from stillhouse.store import StorePath
from stillhouse.store.documents import FORMAT_VERSION, DamagedError, check_version

_LOCATION = {"path", "revision"}
_OF_THE_MODEL: Any = {"path": True, "revision": True, "audio": {"encoder", "revision"}}
_OF_THE_OBJECTIVE: Any = {"teacher": _LOCATION, "query_chunk": True, "target_chunk": True}
_WITHOUT_EFFECT = {
    *("checkpoint_steps", "checkpoint_epochs", "checkpoint_minutes", "keep_checkpoints"),
    *("parallelism", "activation_checkpointing", "micro_batch_tokens", "validation_steps", "validation_rows"),
}


@dataclass(frozen=True)
class Record:
    recipe: Recipe
    digests: dict[str, str]
    """The content behind each setting that names files, by that setting's key."""
    files: list[dict[str, Any]]
    start: str | None = None
    """The promoted model that training started from, as a path within the store."""

    def encode(self) -> bytes:
        resolved: dict[str, Any] = {"format_version": FORMAT_VERSION, "digests": self.digests, "files": self.files}
        resolved |= {"start": self.start} if self.start else {}
        content = {**self.recipe.model_dump(mode="json", exclude_none=True), "resolved": resolved}
        return yaml.safe_dump(content, sort_keys=False, allow_unicode=True).encode()

    @classmethod
    def read(cls, place: StorePath) -> "Record | None":
        try:
            content = yaml.safe_load(place.read())
            resolved = content.pop("resolved")
            check_version(resolved["format_version"], place)
            return cls(parse_recipe(content, str(place)), resolved["digests"], resolved["files"], resolved.get("start"))
        except MissingError:
            return None
        except (yaml.YAMLError, AttributeError, KeyError, TypeError) as error:
            raise DamagedError(f"{place} is damaged. Restore it, or give the run a new name.") from error

    def require_same_settings(self, recipe: Recipe) -> None:
        if change := next(self.changes(recipe), None):
            raise self._refusal(change)

    def changes(self, recipe: Recipe) -> Iterator[str]:
        before, now = _decisive(self.recipe), _decisive(recipe)
        for key in dict.fromkeys(["objective.kind", *before, *now]):
            if before.get(key) != now.get(key) and (key, now.get(key)) != ("model.dtype", "auto"):
                yield f"{key} was {before.get(key)!r} and is now {now.get(key)!r}"

    def require_same_content(self, recipe: Recipe, digests: dict[str, str]) -> None:
        for key, value in digests.items():
            if self.digests.get(key) != value:
                before, now = (dict(_flatten("data", _reading(each))) for each in (self.recipe, recipe))
                causes = [name for name in before | now if before.get(name) != now.get(name)]
                hint = f" (see {', '.join(causes[:3])})" if causes and key == "data.train" else ""
                raise self._refusal(f"the content of {key} has changed{hint}")

    def _refusal(self, change: str) -> InputError:
        return InputError(
            f"The run {self.recipe.name!r} has already trained, but {change}. Undo that, or start "
            "another run with --set name=..., which reuses any traces."
        )


def inputs_digest(recipe: Recipe, digests: dict[str, str]) -> str:
    """What `{inputs}` in a name stands for."""
    return digest({key: value for key, value in _decisive(recipe).items() if value is not None}, digests)[:10]


def portable_settings(recipe: Recipe) -> dict[str, Any]:
    """Those that all ranks must share: all but the paths, which nodes may mount in different places."""
    others = recipe.model_dump(mode="json", include={"name", "train", "evaluate"})
    data = {"budget": recipe.data.failure_budget, "sources": recipe.data.eval_share or len(recipe.data.eval_sources)}
    return _decisive(recipe) | others | data


def _decisive(recipe: Recipe) -> dict[str, Any]:
    """The settings that decide the trained weights, apart from those that name files."""
    model = recipe.model.model_dump(mode="json", exclude=_OF_THE_MODEL)
    model["freeze"] = sorted(set(recipe.model.freeze))
    objective = recipe.objective.model_dump(mode="json", exclude=_OF_THE_OBJECTIVE)
    train = recipe.train.model_dump(mode="json", exclude=_WITHOUT_EFFECT) | {"lr": recipe.lr}
    if not recipe.train.steps:
        train["epochs"] = recipe.train.epochs or 1
    # A name with `{inputs}` leaves out what is None. Where AdamW runs does not change its result.
    train["optimizer"] = "muon" if recipe.train.optimizer == "muon" else None
    sections = {"objective": objective, "model": model, "train": train, "data": _mixing(recipe)}
    return dict(pair for name, section in sections.items() for pair in _flatten(name, section))


def _mixing(recipe: Recipe) -> dict[str, Any]:
    sources = {str(i): source.model_dump(include={"weight", "samples"}) for i, source in enumerate(recipe.data.train)}
    return {"train": sources, "one_source_per_batch": recipe.data.one_source_per_batch or None}


def _reading(recipe: Recipe) -> dict[str, Any]:
    sources = {str(i): source.model_dump(exclude={"name", "files"}) for i, source in enumerate(recipe.data.train)}
    shared = recipe.data.model_dump(include={"max_length", "track", "audio_seconds"})
    return {"train": sources, **shared, "eval": recipe.data.eval_share}


def _flatten(prefix: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _flatten(f"{prefix}.{key}", item)
    else:
        yield prefix, value
