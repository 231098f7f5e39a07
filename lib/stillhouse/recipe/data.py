"""The recipe's `data` section."""

from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BeforeValidator, Discriminator, Field, PositiveFloat, PositiveInt, Tag, model_validator

from stillhouse.recipe.action import Robot
from stillhouse.recipe.section import Location, Section, Share, path_alone

Track = Literal["vision_only", "vision_mono", "vision_stereo"]
TRACKS: tuple[Track, ...] = get_args(Track)
"""By the channels that are heard."""
MimicItGroup = Literal["IMAGE_TEXT", "TEXT_ONLY", "VIDEO_TEXT", "IMAGE_TEXT_IN_CONTEXT"]
HUB = "hf://datasets/"


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _one_or_many(value: Any) -> Any:
    return [path_alone(item) for item in _listed(value)]


class MimicIt(Section):
    """Named as in MIMIC-IT's own data YAML."""

    group: MimicItGroup | None = None
    """`IMAGE_TEXT`: the row's pictures open the first turn. `VIDEO_TEXT`: likewise, as 32 evenly spaced frames unless
    `frames` is set. `IMAGE_TEXT_IN_CONTEXT`: every turn shows its own. `TEXT_ONLY`: none. Without a group, every turn
    shows its own if they differ."""
    images_path: Location | None = None
    """Parquet indexed by image id with a column `base64`, a folder of such files, or JSON from id to base64."""
    train_config_path: Location | None = None
    """JSON from an id to the ids of its examples. Only the ids that it lists are rows."""
    populate_rel_ins: bool = False
    """Without a train configuration, takes `rel_ins_ids` as the examples."""
    task_description: Annotated[tuple[str, ...], BeforeValidator(_listed)] = ()
    """A system turn, or a list from which each row's id picks one."""


class Source(Section):
    """An item of `data.train` or `data.eval`."""

    path: Location
    """A [file](data.md), a folder or a glob with `*`, `**` and `?`; local or `s3://`. Or a data set on [the
    hub](data.md#the-hub), or MIMIC-IT's data YAML."""
    files: tuple[str, ...] | None = None
    """Of the files that `path` takes in, the only ones to read. `submit` fills it in."""
    subset: str | None = None
    """Of a data set on the hub."""
    split: str | None = None
    """Likewise."""
    revision: str | None = None
    """Likewise."""
    name: str | None = None
    """Its name in reports. By default, the file's."""
    format: (
        Literal["plain", "messages", "sharegpt", "completion", "mimicit", "thinkmorph", "search", "pairs"] | None
    ) = None
    """A [row format](formats.md): `plain`, `messages`, `sharegpt`, `completion`, `mimicit`, `thinkmorph` or `search`.
    By default, each row's columns decide. `contrastive` always reads [`pairs`](retrieval.md#rows)."""
    columns: dict[str, str | None] = {}
    """Our field to the file's column, such as `{question: query}`. `{notes: null}` ignores a column."""
    media_root: Location | None = None
    """The folder at which the rows' relative paths start. By default, the data file's."""
    limit: PositiveInt | None = None
    """Takes only the first rows."""
    weight: PositiveFloat | None = None
    """In `train`: its [part of each epoch](mixing.md), relative to the other sources."""
    samples: PositiveInt | None = None
    """The same, in rows."""
    prompt: str | None = None
    """The question for rows that have none."""
    system: str | None = None
    """A system turn for rows that have none."""
    frames: Annotated[int, Field(ge=1, le=1024)] | None = None
    """The pictures that a video becomes. By default, 8."""
    boxes: Literal["pixels", "thousandths"] | None = None
    """For ms-swift's `objects`: `pixels` or `thousandths`."""
    interleaved: bool = False
    """For ThinkMorph rows: the target is the thoughts around the visual thoughts."""
    mimicit: MimicIt | None = None
    """For [MIMIC-IT](formats.md#mimicit)."""
    robot: Robot | None = None
    """For a [LeRobot data set](robots.md#data)."""
    track: Track | None = None
    """In place of `data.track`."""
    audio_seconds: PositiveFloat | None = None
    """In place of `data.audio_seconds`."""

    @property
    def is_on_hub(self) -> bool:
        return self.path.startswith(HUB)


Sources = Annotated[tuple[Source, ...], BeforeValidator(_one_or_many)]


def _kind_of_eval(value: Any) -> str:
    return "share" if isinstance(value, int | float) else "sources"


class Data(Section):
    train: Annotated[Sources, Field(min_length=1)]
    """Sources, each a path or a mapping."""
    eval: Annotated[
        Annotated[Sources, Tag("sources")] | Annotated[float, Field(gt=0, lt=1), Tag("share")],
        Discriminator(_kind_of_eval),
    ] = ()
    """Sources, or a [share of the training rows](mixing.md#holding-out-a-share) such as 0.05. Without it, a run ends
    after training."""
    max_length: PositiveInt | None = None
    """Tokens in a row as the student sees it, images included. A longer row fails; it is never cut. By default, the
    model's context."""
    failure_budget: Share = 0.001
    """The share of rows that may fail, in `train` and in `eval` each."""
    one_source_per_batch: bool = False
    """Draws each step's rows from a single source."""
    track: Track | None = None
    """`vision_only`, `vision_mono` or `vision_stereo`: [the most that is heard](audio.md#tracks). By default, the row
    and the model decide."""
    audio_seconds: PositiveFloat | None = None
    """Only this much of each clip's start is heard."""
    web_hosts: tuple[Annotated[str, Field(pattern=r"^(\*\.)?[A-Za-z0-9][A-Za-z0-9._-]*(:\d+)?$")], ...] = ()
    """The hosts from which [web addresses](data.md#web-addresses) in rows are fetched."""

    @model_validator(mode="after")
    def mixing_is_given_one_way(self) -> Self:
        if any(s.weight for s in self.train) and not all(s.weight and not s.samples for s in self.train):
            raise ValueError("weights compare sources, so give every source in train a weight and none samples.")
        if any(source.weight or source.samples for source in self.eval_sources):
            raise ValueError("weight and samples are for sources in train. In eval, limit takes fewer rows.")
        return self

    @property
    def eval_sources(self) -> tuple[Source, ...]:
        return self.eval if isinstance(self.eval, tuple) else ()

    @property
    def eval_share(self) -> float | None:
        return None if isinstance(self.eval, tuple) else self.eval

    @property
    def sources(self) -> list[tuple[str, int, Source]]:
        """Each with its list, `train` or `eval`, and its number there."""
        lists = {"train": self.train, "eval": self.eval_sources}
        return [(key, number, source) for key, sources in lists.items() for number, source in enumerate(sources)]
