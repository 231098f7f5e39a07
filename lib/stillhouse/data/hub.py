"""Which files of a data set on the hub make up a subset and a split, as the `datasets` library decides it."""

import re
from collections.abc import Collection
from typing import Any

from stillhouse.data.globs import glob_pattern
from stillhouse.errors import InputError, suggest
from stillhouse.recipe.data import HUB, Source
from stillhouse.store import Entry
from stillhouse.store.hub import HubPath, describe

_SPLIT_WORDS = {"train": "train|training", "validation": "validation|valid|dev|val", "test": "test|testing|eval"}


def hub_root(source: Source) -> HubPath:
    name = source.path.removeprefix(HUB)
    return HubPath(name, describe(name, source.revision).commit)


def pinned_revision(source: Source) -> str | None:
    return hub_root(source).commit if source.is_on_hub else None


def split_files(source: Source, key: str, entries: Collection[Entry]) -> list[Entry]:
    """Of these files of the data set, those of the source's split."""
    root = hub_root(source)
    by_name = {entry.path.below(root): entry for entry in entries}
    config = _config(describe(root.repository, root.commit).configs, source, key)
    folder = f"{config['data_dir'].strip('/')}/" if config.get("data_dir") else ""
    names = [name.removeprefix(folder) for name in by_name if name.startswith(folder)]
    splits = _declared(config["data_files"], names) if config.get("data_files") else _by_name(names)
    split = source.split or ("test" if key.startswith("data.eval") else "train")
    if splits and split not in splits:
        raise InputError(f"{key}.split: {source.path} has no split {split!r}. {suggest(split, splits)}")
    return [by_name[folder + name] for name in splits.get(split, ())]


def _config(configs: list[dict[str, Any]], source: Source, key: str) -> dict[str, Any]:
    if not configs:
        return {"data_dir": source.subset}
    named = {str(config.get("config_name", "default")): config for config in configs}
    defaults = (name for name, config in named.items() if config.get("default") or len(named) == 1)
    subset = source.subset or next(defaults, "default")
    if subset not in named:
        raise InputError(f"{key}.subset: {source.path} has no subset {subset!r}. {suggest(subset, named)}")
    return named[subset]


def _declared(data_files: Any, names: list[str]) -> dict[str, list[str]]:
    splits: dict[str, list[str]] = {}
    for item in _listed(data_files):
        split, globs = (item["split"], item["path"]) if isinstance(item, dict) else ("train", item)
        for pattern in map(glob_pattern, _listed(globs)):
            splits.setdefault(str(split), []).extend(filter(pattern.fullmatch, names))
    return splits


def _by_name(names: list[str]) -> dict[str, list[str]]:
    splits: dict[str, list[str]] = {}
    for name in names:
        shard = re.fullmatch(r"data/(\w+)-\d{5}-of-\d{5}.*", name)
        spelt = (s for s, words in _SPLIT_WORDS.items() if re.search(rf"(^|[-._ /\d])({words})[-._ /\d]", name))
        if split := shard[1] if shard else next(spelt, None):
            splits.setdefault(split, []).append(name)
    return splits or ({"train": names} if names else {})


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
