"""MMEB's training and evaluation rows, with IDMR's hard negatives."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from stillhouse.data.formats.cells import Cells, as_list, as_text, is_empty
from stillhouse.data.images import Picture
from stillhouse.data.sample import Image, Part, Role, Text, Turn
from stillhouse.errors import RowError
from stillhouse.recipe.data import Source

QUERY = ("qry", "qry_image_path", "qry_text", "qry_img_path")
TARGET = ("pos_text", "pos_image_path", "tgt_text", "tgt_img_path")
FIELDS = ("neg_text", "neg_image_path", "hard_neg_text", "hard_neg_image_path", "qry_inst", "tgt_inst")
_MARKER = "<|image_1|>"
_candidate_picture = lru_cache(2048)(Picture)
"""Rows list the same thousand files again and again."""


def read(cells: Cells, source: Source) -> list[Turn]:
    def picture(value: Any) -> Picture:
        found = cells.picture(value)
        return _candidate_picture(found.path) if found.path else found

    instruction = cells.text("qry_inst", source.prompt or "")
    query = _joined(instruction, cells.text("qry", cells.text("qry_text", "")))
    turns = _item("query", query, cells.get("qry_image_path", cells.get("qry_img_path")), cells.picture)
    turns += _item("target", cells.text("pos_text", ""), cells.get("pos_image_path"), cells.picture)
    for number, (text, image) in enumerate(_listed(cells, "tgt_text", "tgt_img_path")):
        turns += _item("candidate" if number else "target", _joined(cells.text("tgt_inst", ""), text), image, picture)
    for name in ("neg", "hard_neg"):
        for text, image in _listed(cells, f"{name}_text", f"{name}_image_path"):
            turns += _item("negative", text, image, cells.picture)
    return turns


def _listed(cells: Cells, texts_field: str, images_field: str) -> list[tuple[str, Any]]:
    texts, images = (as_list(cells.get(field, [])) for field in (texts_field, images_field))
    if texts and images and len(texts) != len(images):
        raise RowError(f"{texts_field} has {len(texts):,} entries and {images_field} has {len(images):,}.")
    pairs = zip(texts or [""] * len(images), images or [None] * len(texts), strict=True)
    return [("" if is_empty(text) else as_text(text, texts_field), image) for text, image in pairs]


def _joined(instruction: str, text: str) -> str:
    return "\n".join(filter(None, (instruction, text)))


def _item(role: Role, text: str, image: Any, picture: Callable[[Any], Picture]) -> list[Turn]:
    """None if it is empty. Without a marker, the picture comes first."""
    pictures: list[Part] = [] if is_empty(image) else [Image(picture(image))]
    if text.count(_MARKER) > len(pictures):
        raise RowError(f"The {role} has {text.count(_MARKER)} {_MARKER} markers and {len(pictures)} pictures.")
    before, _, after = text.rpartition(_MARKER)
    parts = (*([Text(before)] if before else []), *pictures, *([Text(after)] if after else []))
    return [Turn(role, parts)] if parts else []
