"""From a YAML file and `--set` overrides to a `Recipe`. No message quotes a value: it might be a secret."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from stillhouse.errors import InputError
from stillhouse.recipe.cluster import JOBS
from stillhouse.recipe.data import HUB, Source
from stillhouse.recipe.mimicit import listed_sources
from stillhouse.recipe.schema import Recipe
from stillhouse.recipe.section import Section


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
    values = _read_yaml(path, "recipe")
    if not isinstance(values, dict):
        raise InputError(f"{path} is not a recipe. It needs the keys name, store, model, data and objective.")
    values.pop("resolved", None)  # A run's own recipe.yaml is a recipe too.
    for override in overrides:
        _apply(values, override)
    settings = parse_recipe(values, str(path)).model_dump(mode="json")
    _anchor_paths(settings, path.absolute().parent)
    for key, count_key in (("train", "samples"), ("eval", "limit")):
        if isinstance(sources := settings["data"][key], list):
            place, folder = f"data.{key}", path.absolute().parent
            settings["data"][key] = [each for source in sources for each in _resolved(source, folder, place, count_key)]
    return _validated(Recipe, settings, str(path))


def parse_recipe(values: dict[str, Any], origin: str) -> Recipe:
    return _validated(Recipe, _without_nulls(values), origin)


def _validated[S: Section](section: type[S], values: dict[str, Any], origin: str) -> S:
    try:
        return section.model_validate(values)
    except ValidationError as error:
        # A list whose only item is wrong is also reported as too short.
        causes = [item for item in error.errors() if item["type"] != "too_short"] or error.errors()
        raise InputError(f"{origin}: " + "\n  ".join(dict.fromkeys(map(_describe, causes)))) from None


def _read_yaml(path: Path, what: str) -> Any:
    try:
        return _parse_yaml(path.read_bytes(), str(path))
    except OSError as error:
        raise InputError(f"Cannot read the {what} {path}: {error.strerror}. Check the path.") from error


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
    if parts[:3] == ["objective", "teacher", "other"]:
        del parts[2]
    if parts[:3] == ["model", "lora", "on"]:
        del parts[2]
    if parts[:2] == ["data", "eval"]:
        del parts[2:3]  # Likewise whether it took it for sources or for a share.
    if parts[:2] == ["data", "web_hosts"] and parts[2:]:
        return f"{'.'.join(parts)}: give a host alone, such as images.example.com or *.example.com."
    if parts[:2] == ["cluster", "images"]:
        return f"cluster.images: give the file that `make push` writes, or an image for each of {', '.join(JOBS)}."
    message = {
        "missing": "this key is required. Add it.",
        "union_tag_not_found": "this key is required. Choose from: action, contrastive, distill, on_policy, sft.",
        "union_tag_invalid": "unknown kind. Choose from: action, contrastive, distill, on_policy, sft.",
        "model_type": "expected a section of keys and values.",
        "tuple_type": "expected a list, such as [a, b].",
        "too_short": "this list has too few items.",
        "string_pattern_mismatch": "use letters, digits, '.', '_' and '-', starting with a letter or digit.",
    }.get(error["type"], error["msg"].removeprefix("Value error, "))
    return f"{'.'.join(parts)}: {message}" if parts else message


def _anchor(section: dict[str, Any], key: str, folder: Path) -> None:
    if section[key] and "://" not in section[key]:
        section[key] = os.path.normpath(folder / Path(section[key]).expanduser())


def _anchor_paths(settings: dict[str, Any], folder: Path) -> None:
    _anchor(settings, "store", folder)
    if isinstance(settings["cluster"]["images"], str):
        _anchor(settings["cluster"], "images", folder)
    _anchor(settings["cache"], "path", folder)
    student, teacher = settings["model"], settings["objective"].get("teacher")
    for model, key in ((student, "path"), (teacher, "path"), (student["audio"], "encoder")):
        if isinstance(model, dict) and (re.search("^[.~]|/$", model[key]) or (folder / model[key]).is_dir()):
            _anchor(model, key, folder)  # Anything else is a name on the hub.


def _resolved(source: dict[str, Any], folder: Path, key: str, count_key: str) -> list[dict[str, Any]]:
    """The source with its paths anchored, or those that its MIMIC-IT YAML lists."""
    path = source["path"]
    if name := _hub_name(path, folder):
        source["path"] = HUB + name
    elif given := [word for word in ("subset", "split", "revision") if source[word]]:
        raise InputError(f"{key}: only a data set on the hub has a {given[0]}. Remove it, and choose files by path.")
    _anchor(source, "path", folder)
    _anchor(source, "media_root", folder)
    for field in ("images_path", "train_config_path") if source["mimicit"] else ():
        _anchor(source["mimicit"], field, folder)
    if not _is_yaml(path):
        return [source]
    if "://" in path:
        raise InputError(f"{key}: a data YAML is read with the recipe, so keep it on this machine.")
    file = Path(source["path"])
    listed = listed_sources(_read_yaml(file, "data YAML"), source, count_key)
    sources = [_validated(Source, each, f"{file}, {each['name']}").model_dump(mode="json") for each in listed]
    if not sources or any(_is_yaml(each["path"]) for each in sources):
        raise InputError(f"{file} must list at least one data set, and no further YAML.")
    return [each for source in sources for each in _resolved(source, file.parent, key, count_key)]


def _is_yaml(path: str) -> bool:
    return path.lower().endswith((".yaml", ".yml"))


def _hub_name(path: str, folder: Path) -> str | None:
    """As with models, `owner/name` is on the hub unless there is such a folder. A file's ending rules it out."""
    if path.startswith("hf://"):
        return path.removeprefix(HUB).removeprefix("hf://").strip("/")
    is_name = re.fullmatch(r"\w[\w.-]*/[\w.-]+", path) and not re.search(r"\.[a-z]\w*$", path, re.IGNORECASE)
    return path if is_name and not (folder / path).parent.exists() else None
