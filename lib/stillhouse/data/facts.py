"""What the pass over a file learns of each row, kept beside the index for `check` and for the held-out share."""

import io
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from stillhouse.data.sample import Sample
from stillhouse.digests import digest
from stillhouse.recipe.data import TRACKS
from stillhouse.store import StorePath
from stillhouse.store.documents import DELETE_IT, FORMAT_VERSION, DamagedError

_GROUP_ROWS = 4096
SCHEMA = pa.schema(
    {
        "row": pa.int64(),
        "content": pa.binary(16),
        "subject": pa.uint64(),
        "pictured": pa.bool_(),
        "hinted": pa.bool_(),
        "tokens": pa.int32(),
        "supervised": pa.int32(),
        "media": pa.list_(pa.uint64()),
        "pictures": pa.list_(pa.uint64()),
        "picture_tokens": pa.list_(pa.int32()),
        "track": pa.int8(),
        "clips": pa.list_(pa.uint64()),
        "clip_tokens": pa.list_(pa.int32()),
    },
    {"format_version": str(FORMAT_VERSION)},
)


@dataclass(frozen=True)
class Size:
    """A sample in tokens."""

    tokens: int
    supervised: int
    pictures: Mapping[str, int]
    """The embeddings of each picture, by its digest. Those that the teacher alone sees are included."""
    clips: Mapping[str, int] = field(default_factory=dict)


def facts_of(sample: Sample, size: Size) -> dict[str, Any]:
    """`subject` is what the row asks about: the student's pictures and audio, or without any the user's words.

    For retrieval, only the query and the target count. The steps of a search have its first view in common.
    A robot's frame is about its episode.
    """
    student = sample.student_view()
    if student.turns[0].role == "query":
        student = Sample(student.turns[:2])
    shown = sorted({item.file_digest for item in student.media[: 1 if sample.decision else None]})
    media = [item.file_digest for item in sample.media]
    if sample.motion:  # Episodes may have a frame in common, such as that of the robot at rest.
        shown = media = [sample.motion.episode]
    return {
        "content": bytes.fromhex(sample.digest()),
        "subject": _number(digest(shown or [turn.text for turn in student.turns if turn.role in ("user", "query")])),
        "pictured": bool(student.pictures),
        "hinted": sample.has_hints,
        "tokens": size.tokens,
        "supervised": size.supervised,
        "media": sorted(set(map(_number, media))),
        "pictures": list(map(_number, size.pictures)),
        "picture_tokens": list(size.pictures.values()),
        "track": TRACKS.index(sample.track),
        "clips": list(map(_number, size.clips)),
        "clip_tokens": list(size.clips.values()),
    }


def _number(hexadecimal: str) -> int:
    return int(hexadecimal[:16], 16)


class FactsWriter:
    def __init__(self, file: Any) -> None:
        self._writer = pq.ParquetWriter(file, SCHEMA, compression="zstd", use_dictionary=False)
        self._waiting: list[Any] = []

    def add(self, rows: list[dict[str, Any]]) -> None:
        self._waiting.append(pa.Table.from_pylist(rows, SCHEMA))
        if sum(map(len, self._waiting)) >= _GROUP_ROWS:
            self._flush()

    def close(self) -> None:
        self._flush()
        self._writer.close()

    def _flush(self) -> None:
        self._writer.write_table(pa.concat_tables([SCHEMA.empty_table(), *self._waiting]))
        self._waiting = []


@contextmanager
def writing_facts(place: StorePath) -> Iterator[FactsWriter]:
    with tempfile.NamedTemporaryFile() as file:
        with closing(FactsWriter(file.name)) as writer:
            yield writer
        place.upload(Path(file.name))


def read_facts(place: StorePath) -> Any:
    """A table with a line for each row of the file. That of a failed row holds only its number."""
    try:
        return pq.ParquetFile(io.BytesIO(place.read())).read(use_threads=False)
    except (pa.ArrowException, OSError) as error:
        raise DamagedError(f"{place} is damaged.{DELETE_IT}") from error
