"""From a YAML file and `--set` overrides to a `Recipe`. No message quotes a value: it might be a secret."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from stillhouse.errors import InputError
from stillhouse.recipe.cluster import JOBS
from stillhouse.recipe.schema import Recipe


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, where YAML would keep only the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value!r} appears twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def load_recipe(path: Path, overrides: Iterable[str] = ()) -> Recipe:
    try:
        values = _parse_yaml(path.read_bytes(), str(path))
    except OSError as error:
        raise InputError(f"Cannot read the recipe {path}: {error.strerror}. Check the path.") from error
    if not isinstance(values, dict):
        raise InputError(f"{path} is not a recipe. It needs the keys name, store, model, data and objective.")
    values.pop("resolved", None)  # A run's own recipe.yaml is a recipe too.
    for override in overrides:
        _apply(values, override)
    settings = parse_recipe(values, str(path)).model_dump(mode="json")
    _anchor_paths(settings, path.absolute().parent)
    return Recipe.model_validate(settings)


def parse_recipe(values: dict[str, Any], origin: str) -> Recipe:
    try:
        return Recipe.model_validate(_without_nulls(values))
    except ValidationError as error:
        # A list whose only item is wrong is also reported as too short.
        causes = [item for item in error.errors() if item["type"] != "too_short"] or error.errors()
        raise InputError(f"{origin}: " + "\n  ".join(dict.fromkeys(map(_describe, causes)))) from None


def _parse_yaml(text: bytes | str, origin: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{origin}{line}: {error.problem}. Fix the YAML there.") from None
    except (yaml.YAMLError, ValueError):
        raise InputError(f"{origin} is not valid YAML text. Save it as UTF-8 and check its values.") from None


def _without_nulls(value: Any) -> Any:
    """An empty or null key means its default."""
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    if isinstance(value, dict):
        return {k: v if k in ("columns", "pod_patch") else _without_nulls(v) for k, v in value.items() if v is not None}
    return value


def _apply(values: dict[str, Any], override: str) -> None:
    dotted, equals, text = override.partition("=")
    if not equals:
        raise InputError("--set takes dotted.key=value, such as --set train.lr=1e-4.")
    value = _parse_yaml(text, f"--set {dotted}")
    keys = dotted.split(".")
    node: Any = values
    for depth, key in enumerate(keys):
        slot: str | int = key
        if isinstance(node, list):
            if not key.isdecimal() or int(key) >= len(node):
                raise InputError(
                    f"--set {dotted}: {'.'.join(keys[:depth])} is a list of {len(node)}. "
                    "Name an item by its number, starting at 0."
                )
            slot = int(key)
        elif not isinstance(node, dict):
            raise InputError(f"--set {dotted}: {'.'.join(keys[:depth])} is a single value. Set it whole.")
        elif node.get(key) is None:
            node[key] = {}
        if depth == len(keys) - 1:
            node[slot] = value
        node = node[slot]


def _describe(error: ErrorDetails) -> str:
    parts = [str(part) for part in error["loc"]]
    if parts[:1] == ["objective"]:
        # Pydantic puts the chosen kind into the place.
        parts[1:2] = ["kind"] if error["type"].startswith("union_tag") else []
    if parts[:2] == ["cluster", "images"]:
        return f"cluster.images: give the file that `make push` writes, or an image for each of {', '.join(JOBS)}."
    message = {
        "missing": "this key is required. Add it.",
        "union_tag_not_found": "this key is required. Choose from: distill, sft.",
        "union_tag_invalid": "unknown kind. Choose from: distill, sft.",
        "model_type": "expected a section of keys and values.",
        "tuple_type": "expected a list, such as [a, b].",
        "too_short": "this list has too few items.",
        "string_pattern_mismatch": "use letters, digits, '.', '_' and '-', starting with a letter or digit.",
    }.get(error["type"], error["msg"].removeprefix("Value error, "))
    return f"{'.'.join(parts)}: {message}" if parts else message


def _anchor_paths(settings: dict[str, Any], folder: Path) -> None:
    def anchor(section: dict[str, Any], key: str = "path") -> None:
        if section[key] and "://" not in section[key]:
            section[key] = os.path.normpath(folder / Path(section[key]).expanduser())

    anchor(settings, "store")
    if isinstance(settings["cluster"]["images"], str):
        anchor(settings["cluster"], "images")
    for section in (settings["cache"], *settings["data"]["train"], *settings["data"]["eval"]):
        anchor(section)
    for model in filter(None, (settings["model"], settings["objective"].get("teacher"))):
        if model["path"].startswith((".", "~")) or (folder / model["path"]).is_dir():  # Else a hub name.
            anchor(model)
