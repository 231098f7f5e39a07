"""MIMIC-IT's data YAML, which stands in a recipe for the sources that it lists."""

from collections.abc import Iterator
from typing import Any, get_args

from stillhouse.errors import InputError, suggest
from stillhouse.recipe.data import MimicItGroup

_GROUPS = get_args(MimicItGroup)
_SETTINGS = ("images_path", "train_config_path", "task_description")
_KEYS = ("mimicit_path", "num_samples", *_SETTINGS)


def listed_sources(groups: Any, template: dict[str, Any], count_key: str) -> Iterator[dict[str, Any]]:
    """Each takes its other keys from the source that names the YAML. `num_samples` becomes `count_key`."""
    file = template["path"]
    for group, datasets in _mapping(groups, file, _GROUPS).items():
        for name, entry in _mapping(datasets or {}, f"{file}, {group}").items():
            where = f"{file}, {group}.{name}"
            count = _mapping(entry, where, _KEYS).get("num_samples") or 0
            if type(count) is not int or count < -1:
                raise InputError(f"{where}.num_samples is a whole number, or -1 or 0 for all rows.")
            if not entry.get("mimicit_path"):
                raise InputError(f"{where} has no mimicit_path. Name the file of instructions.")
            settings = (template["mimicit"] or {}) | {key: entry[key] for key in _SETTINGS if entry.get(key)}
            own = {"path": entry["mimicit_path"], "name": name, "mimicit": settings | {"group": group}}
            yield template | own | ({count_key: count} if count > 0 else {})


def _mapping(value: Any, where: str, known: tuple[str, ...] = ()) -> dict[Any, Any]:
    if not isinstance(value, dict):
        raise InputError(f"{where}: expected MIMIC-IT's layout of groups, data sets and their settings.")
    for key in value:
        if known and key not in known:
            raise InputError(f"{where}: unknown key {key!r}. {suggest(str(key), known)}")
    return value
