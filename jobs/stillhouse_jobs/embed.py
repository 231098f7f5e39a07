"""A data set's vectors, as one Parquet file."""

import tempfile
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from stillhouse.background import prefetch
from stillhouse.data.dataset import Dataset
from stillhouse.data.files import Reading
from stillhouse.data.index import Shelf
from stillhouse.data.pool import VectorsByKey
from stillhouse.data.sample import Sample
from stillhouse.data.web import Web
from stillhouse.errors import InputError
from stillhouse.models import embedding
from stillhouse.models.files import cache_folder
from stillhouse.models.hardware import out_of_memory_advice
from stillhouse.recipe import Recipe
from stillhouse.recipe.data import Source
from stillhouse.runs.named import find_named, load_named
from stillhouse.runs.pairs import pair_inspector
from stillhouse.store import LocalPath, StorePath, locate
from stillhouse.store.documents import FORMAT_VERSION
from stillhouse.telemetry import counted, log, progress

_SIDES = ("query", "target")
_VECTOR = pa.list_(pa.float32())
_SCHEMA = pa.schema(
    {"id": pa.string(), "file": pa.string(), "row": pa.int64(), "query": _VECTOR, "target": _VECTOR},
    {"format_version": str(FORMAT_VERSION)},
)
_BLOCKS_IN_A_GROUP = 64


def embed(named: Recipe | str, data: str, output: str, columns: dict[str, Any], prompt: str | None) -> None:
    """`columns` maps our fields to the file's columns."""
    place = _place(output)
    if place.exists():
        raise InputError(f"{place} exists already. Delete it, or name another file.")
    pretrained = find_named(named)
    if not (exported := embedding.exported_settings(pretrained.files)):
        raise InputError(f"{pretrained.files.path} was not trained with objective.kind contrastive.")
    settings, path = exported.embedding(), data if "://" in data else str(Path(data).resolve())
    source = Source(path=path, format="pairs", columns=columns, prompt=prompt)
    shelf = LocalPath(cache_folder() / "index")
    web = Web(named.data.web_hosts, locate(named.store) / "web") if isinstance(named, Recipe) else None
    inspector = pair_inspector(pretrained.renderer, settings, None)
    reading = Reading(web=web, answers=False, channels=pretrained.channels)
    rows = Dataset.scan("DATA", [source], reading, inspector, Shelf(shelf))
    for file, failure in rows.failures[:1]:
        raise InputError(
            f"{counted(len(rows.failures), 'row')} cannot be used. {file}, row {failure.row}: {failure.reason}"
        )
    if exported.instructions and prompt is None and next(rows.samples()).turns[0].role == "query":
        raise InputError(
            f"The model's queries were trained with a prompt: {', '.join(map(repr, exported.instructions))}. "
            "Give it with --prompt, or do without by --prompt ''."
        )

    with tempfile.NamedTemporaryFile() as scratch, out_of_memory_advice("The model needs a larger device."):
        model = load_named(pretrained)
        with pq.ParquetWriter(scratch.name, _SCHEMA) as writer, progress("Embedding", len(rows)) as advance:
            tables = []
            for number, (_, samples) in enumerate(prefetch(rows.read()), 1):
                items = (item for sample in samples for item in sample.turns if item.role in _SIDES)
                tables.append(_table(samples, embedding.embed(model, settings, items)))
                if number % _BLOCKS_IN_A_GROUP == 0:
                    writer.write_table(pa.concat_tables(tables))
                    tables = []
                advance(len(samples))
            if tables:
                writer.write_table(pa.concat_tables(tables))
        place.upload(Path(scratch.name))
    log(f"The vectors of {counted(len(rows), 'row')} are in {place}.")


def _place(address: str) -> StorePath:
    if not address.endswith(".parquet"):
        raise InputError("OUTPUT is a file whose name ends in .parquet.")
    return locate(address if "://" in address else str(Path(address).resolve()))


def _table(samples: list[Sample], vectors: VectorsByKey) -> Any:
    lines = [
        {"id": sample.id, "file": sample.origin.file, "row": sample.origin.row}
        | {item.role: vectors[item.key] for item in sample.turns if item.role in _SIDES}
        for sample in samples
    ]
    return pa.Table.from_pylist(lines, _SCHEMA)
