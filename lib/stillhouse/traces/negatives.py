"""Mined negatives. A shard holds their text and media, so that training reads no other part of the data."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import pyarrow as pa

from stillhouse.data.audio import Clip
from stillhouse.data.dataset import Dataset
from stillhouse.data.images import Picture
from stillhouse.data.sample import Audio, Image, Part, Sample, Text, Turn
from stillhouse.errors import InputError
from stillhouse.store import StorePath
from stillhouse.traces.tables import WAY_OUT, Shards, SpooledRows, decoded_table, encode_table

ByPosition = Mapping[int, list[Turn]]
_AUDIO = pa.struct({"content": pa.binary(), "window": pa.float64(), "is_mono": pa.bool_()})
_PARTS = pa.list_(pa.struct({"text": pa.string(), "image": pa.binary(), "audio": _AUDIO}))


class Negatives(Shards):
    def __init__(self, place: StorePath) -> None:
        super().__init__(place)
        self._rows = SpooledRows[list[Turn]](self)

    def write(self, block: str, negatives: ByPosition) -> None:
        """A line for each distinct negative, with the rows that it is for."""
        items = {item.key: item for of_row in negatives.values() for item in of_row}
        users: dict[str, list[int]] = {key: [] for key in items}
        for position, of_row in negatives.items():
            for item in of_row:
                users[item.key].append(position)
        parts = [list(map(_stored, item.parts)) for item in items.values()]
        columns = {"positions": pa.array(users.values(), pa.list_(pa.int32())), "parts": pa.array(parts, _PARTS)}
        self._shard(block).write(encode_table(columns, self._name(block)))

    def read(self, block: str) -> ByPosition:
        negatives: dict[int, list[Turn]] = {}
        with decoded_table(self._shard(block).read(), self._name(block)) as table:
            for line in table.to_pylist():
                item = Turn("negative", tuple(map(_restored, line["parts"])))
                for position in line["positions"]:
                    negatives.setdefault(position, []).append(item)
        return negatives

    def require_all(self, data: Dataset) -> None:
        blocks = {block.digest for block in data.blocks}
        if missing := blocks - self._present(".parquet"):
            raise InputError(
                f"{self.place} lacks the negatives of {len(missing):,} of {len(blocks):,} blocks. {WAY_OUT}"
            )

    def added_to(self, sample: Sample) -> Sample:
        return replace(sample, turns=(*sample.turns, *(self._rows.of(sample.origin) or ())))


def _stored(part: Part) -> dict[str, Any]:
    if isinstance(part, Audio):
        return {"audio": {"content": part.clip.data, "window": part.clip.window, "is_mono": part.clip.is_mono}}
    return {"text": part.text} if isinstance(part, Text) else {"image": part.picture.data}


def _restored(part: dict[str, Any]) -> Part:
    if part.get("audio"):
        return Audio(Clip(**part["audio"]))
    return Text(part["text"]) if part["image"] is None else Image(Picture(part["image"]))
