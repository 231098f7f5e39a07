"""A sample: turns of parts, some of which the teacher alone sees."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from stillhouse.data.audio import Clip
from stillhouse.data.images import Noise, Picture
from stillhouse.data.robots.motion import Motion
from stillhouse.data.search import Decision
from stillhouse.digests import digest
from stillhouse.recipe.data import TRACKS, Track

Role = Literal["system", "user", "assistant", "query", "target", "negative", "candidate"]


@dataclass(frozen=True)
class Text:
    text: str
    privileged: bool = False


@dataclass(frozen=True)
class Image:
    picture: Picture
    privileged: bool = False


@dataclass(frozen=True)
class Audio:
    clip: Clip
    privileged: bool = False


Part = Text | Image | Audio


def _content(part: Part) -> tuple[str, str, bool]:
    if isinstance(part, Text):
        return "text", part.text, part.privileged
    if isinstance(part, Audio):
        return "audio", part.clip.digest, part.privileged
    return "image", part.picture.digest, part.privileged


@dataclass(frozen=True)
class Turn:
    role: Role
    parts: tuple[Part, ...]
    is_context: bool = False
    """For an assistant's turn that is read and not trained on."""

    @property
    def text(self) -> str:
        return "".join(part.text for part in self.parts if isinstance(part, Text))

    @cached_property
    def key(self) -> str:
        """Equal for equal queries, and for equal targets, negatives and candidates."""
        return digest(self.role == "query", list(map(_content, self.parts)))


@dataclass(frozen=True)
class Origin:
    """Where a sample was read."""

    source: str = ""
    file: str = ""
    row: int = 0
    """Counted from 1; in JSON Lines, the line."""
    block: str = ""
    position: int = 0
    """Within the block."""

    def __str__(self) -> str:
        return f"{self.file}, row {self.row}"


@dataclass(frozen=True)
class Sample:
    """A conversation whose last turn is the assistant's. Where no answer is needed, that may be empty.

    For retrieval, the turns are a query, its target, and then any negatives and candidates.
    """

    turns: tuple[Turn, ...]
    id: str = ""
    origin: Origin = Origin()
    decision: Decision | None = None
    """If it is a step of a search."""
    motion: Motion | None = None
    """If it is a frame of robot data. The assistant's turn is then empty."""

    @property
    def parts(self) -> list[Part]:
        return [part for turn in self.turns for part in turn.parts]

    @property
    def pictures(self) -> list[Picture]:
        return [part.picture for part in self.parts if isinstance(part, Image)]

    @property
    def clips(self) -> list[Clip]:
        return [part.clip for part in self.parts if isinstance(part, Audio)]

    @property
    def media(self) -> list[Picture | Clip]:
        return [*self.pictures, *self.clips]

    @property
    def track(self) -> Track:
        return TRACKS[max((clip.channels for clip in self.student_view().clips), default=0)]

    @property
    def has_hints(self) -> bool:
        return any(part.privileged for part in self.parts)

    def digest(self) -> str:
        """Of everything that a model can see, the bytes of referenced files included."""
        turns = [(t.role, list(map(_content, t.parts)), *["context"] * t.is_context) for t in self.turns]
        return digest(turns, self.motion.digest()) if self.motion else digest(turns)

    def student_view(self) -> "Sample":
        return self._with(replace(t, parts=tuple(p for p in t.parts if not p.privileged)) for t in self.turns)

    def unheard(self) -> "Sample":
        """Without the student's audio."""

        def silenced(part: Part) -> Part:
            return Text("") if isinstance(part, Audio) and not part.privileged else part

        return self._with(replace(turn, parts=tuple(map(silenced, turn.parts))) for turn in self.turns)

    def teacher_view(self, intro: str, transition: str) -> "Sample":
        """The whole sample, with wording around the hints that end a user turn."""

        def worded(turn: Turn) -> Turn:
            hints = [part for part in turn.parts if part.privileged]
            if turn.role != "user" or not hints:
                return turn
            shared = [part for part in turn.parts if not part.privileged]
            return Turn(turn.role, (*shared, Text(intro, True), *hints, Text(transition, True)))

        return self._with(map(worded, self.turns))

    def with_hints_before_reply(self) -> "Sample":
        """Move hints out of the last turn, so that a teacher who writes that turn still sees them."""
        *earlier, question, reply = self.turns
        hints = tuple(part for part in reply.parts if part.privileged)
        return self._with([*earlier, Turn(question.role, question.parts + hints), self.student_view().turns[-1]])

    def with_empty_hints(self) -> "Sample":
        """Noise for the pictures, and nothing for text and audio."""

        def emptied(part: Part) -> Part:
            return Image(Noise(part.picture), True) if isinstance(part, Image) else Text("", True)

        return self._with(
            replace(t, parts=tuple(emptied(p) if p.privileged else p for p in t.parts)) for t in self.turns
        )

    def _with(self, turns: Iterable[Turn]) -> "Sample":
        return replace(self, turns=tuple(turns))
