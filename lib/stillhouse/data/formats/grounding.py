"""ms-swift's `objects`, which fill the `<ref-object>` and `<bbox>` markers of a chat."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from stillhouse.data.formats.cells import Cells, as_list, as_text
from stillhouse.data.images import Picture
from stillhouse.data.sample import Sample, Text, Turn
from stillhouse.errors import RowError
from stillhouse.recipe.data import Source

_MARKER = re.compile("<ref-object>|<bbox>")


def grounded(turns: list[Turn], cells: Cells, source: Source) -> list[Turn]:
    marked = [marker for turn in turns for marker in _MARKER.findall(turn.text)]
    if not marked or not cells.has("objects"):
        return turns
    if "<bbox>" in marked and not source.boxes:
        raise RowError(
            "The row has boxes, and models differ in how they count them. On the source, set boxes to pixels or "
            "thousandths."
        )
    try:
        [objects] = as_list(cells.get("objects"), "[{")
        names = [as_text(name, "name of an object") for name in objects.get("ref") or ()]
        boxes = list(_boxes(objects, Sample(tuple(turns)).student_view().pictures, source))
    except (AttributeError, TypeError, ValueError, IndexError, OverflowError) as error:
        raise RowError("objects must be {ref: [names], bbox: [[x, y] or [x1, y1, x2, y2]]} in its pictures.") from error
    values = {"<ref-object>": names, "<bbox>": boxes}
    for marker, given in values.items():
        if marked.count(marker) != len(given):
            raise RowError(f"The chat has {marked.count(marker)} of {marker}, but objects has {len(given)}.")
    left = {marker: iter(given) for marker, given in values.items()}

    def filled(text: Text) -> Text:
        return replace(text, text=_MARKER.sub(lambda marker: next(left[marker[0]]), text.text))

    return [replace(t, parts=tuple(filled(p) if isinstance(p, Text) else p for p in t.parts)) for t in turns]


def _boxes(objects: dict[str, Any], pictures: list[Picture], source: Source) -> Iterator[str]:
    boxes = objects.get("bbox") or ()
    in_shares = objects.get("bbox_type") == "norm1"
    for box, number in zip(boxes, objects.get("image_id") or [0] * len(boxes), strict=True):
        if len(box) not in (2, 4):
            raise ValueError
        places = [float(place) for place in box]
        if in_shares or source.boxes == "thousandths":
            sides = pictures[number].size * 2
            shares = places if in_shares else [place / side for place, side in zip(places, sides, strict=False)]
            wholes = sides if source.boxes == "pixels" else [1000] * 4
            places = [share * whole for share, whole in zip(shares, wholes, strict=False)]
        yield str([round(place) for place in places])
