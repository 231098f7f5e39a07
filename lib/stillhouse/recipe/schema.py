"""Every recipe key, with its type and default. docs/recipe.md lists the same keys."""

from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    BeforeValidator,
    Discriminator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    Tag,
    ValidationInfo,
    field_validator,
    model_validator,
)

from stillhouse.recipe.action import Action, Robot
from stillhouse.recipe.cluster import Cluster
from stillhouse.recipe.section import Location, Section

OwnGroup = Literal["vision", "audio", "projector", "language"]
AddedGroup = Literal["ears", "expert"]
"""These are new to a model, so they always train, and whole."""
ADDED = get_args(AddedGroup)
Group = Literal[OwnGroup, AddedGroup]
Track = Literal["vision_only", "vision_mono", "vision_stereo"]
TRACKS: tuple[Track, ...] = get_args(Track)
"""By the channels that are heard."""
Precision = Literal["bfloat16", "float16", "float32"]
Pooling = Literal["last", "mean"]
Parallelism = Literal["replicated", "sharded", "hybrid"]
RetrievalMetric = Literal["precision_at_1", "recall_at_5", "recall_at_10", "mrr", "ndcg_at_10"]
ActionError = Literal[
    "action_l1", "action_mse", "trajectory_mean", "trajectory_final", "trajectory_dtw", "trajectory_frechet"
]
ActionMetric = Literal[
    ActionError, "action_within_0.05", "action_within_0.1", "action_within_0.2", "action_within_0.4", "token_accuracy"
]
ErrorMetric = Literal["loss", "kl", "answer_kl", "wer", "angular_error", "point_distance", ActionError]
"""The lower the better. All others are shares."""
Metric = Literal[
    "accuracy",
    "parse_rate",
    "kl_closed",
    "answer_kl_closed",
    "valid_action_rate",
    "success_rate",
    "point_parse_rate",
    ErrorMetric,
    ActionMetric,
    RetrievalMetric,
]
Share = Annotated[float, Field(ge=0, lt=1)]
MimicItGroup = Literal["IMAGE_TEXT", "TEXT_ONLY", "VIDEO_TEXT", "IMAGE_TEXT_IN_CONTEXT"]

_FOR_CONVERSATIONS = ("system", "frames", "boxes", "interleaved", "mimicit")
HUB = "hf://datasets/"
NAME = r"[A-Za-z0-9][A-Za-z0-9._-]*"
Promoted = Annotated[str, Field(pattern=f"^{NAME}$")]
"""A name under the store's models/."""


def _path_alone(value: Any) -> Any:
    return {"path": value} if isinstance(value, str) else value


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _one_or_many(value: Any) -> Any:
    return [_path_alone(item) for item in _listed(value)]


class Lora(Section):
    rank: PositiveInt = 16
    alpha: PositiveFloat = 32
    dropout: Share = 0.0
    targets: Annotated[tuple[str, ...], Field(min_length=1)] | None = None
    """Endings of linear layers' names. By default, all of them in the unfrozen towers."""


class Pretrained(Section):
    path: Location
    revision: str | None = None
    processor: dict[str, Any] = {}

    @model_validator(mode="after")
    def switches_are_booleans(self) -> Self:
        """The processor would take the text "false" for true."""
        for key, value in self.processor.items():
            if key.startswith("do_") and not isinstance(value, bool):
                raise ValueError(f"processor.{key} must be true or false, without quotes.")
        return self


class NewEars(Section):
    encoder: Location
    revision: str | None = None
    channels: Literal["mono", "stereo"] = "mono"
    frames_per_token: Annotated[int, Field(ge=1, le=50)] = 5
    """Of the encoder's 50 a second."""


class Student(Pretrained):
    freeze: tuple[OwnGroup, ...] = ("vision", "audio", "projector")
    audio: NewEars | None = None
    lora: (
        Annotated[
            Annotated[Lora, Tag("on")] | Annotated[Literal[False], Tag("off")],
            Discriminator(lambda value: "off" if value is False else "on"),
        ]
        | None
    ) = None
    dtype: Literal["auto", Precision] = "auto"
    start_from: Promoted | None = None


class MimicIt(Section):
    """Named as in MIMIC-IT's own data YAML."""

    group: MimicItGroup | None = None
    images_path: Location | None = None
    train_config_path: Location | None = None
    populate_rel_ins: bool = False
    task_description: Annotated[tuple[str, ...], BeforeValidator(_listed)] = ()


class Source(Section):
    path: Location
    files: tuple[str, ...] | None = None
    """Of those that `path` takes in, the only ones to read. `submit` fills it in."""
    subset: str | None = None
    split: str | None = None
    revision: str | None = None
    name: str | None = None
    format: (
        Literal["plain", "messages", "sharegpt", "completion", "mimicit", "thinkmorph", "search", "pairs"] | None
    ) = None
    columns: dict[str, str | None] = {}
    """Our field to the file's column. Null ignores the column of that name."""
    media_root: Location | None = None
    limit: PositiveInt | None = None
    weight: PositiveFloat | None = None
    samples: PositiveInt | None = None
    prompt: str | None = None
    system: str | None = None
    frames: Annotated[int, Field(ge=1, le=1024)] | None = None
    boxes: Literal["pixels", "thousandths"] | None = None
    interleaved: bool = False
    mimicit: MimicIt | None = None
    robot: Robot | None = None
    track: Track | None = None
    audio_seconds: PositiveFloat | None = None

    @property
    def is_on_hub(self) -> bool:
        return self.path.startswith(HUB)


Sources = Annotated[tuple[Source, ...], BeforeValidator(_one_or_many)]


def _kind_of_eval(value: Any) -> str:
    return "share" if isinstance(value, int | float) else "sources"


class Data(Section):
    train: Annotated[Sources, Field(min_length=1)]
    eval: Annotated[
        Annotated[Sources, Tag("sources")] | Annotated[float, Field(gt=0, lt=1), Tag("share")],
        Discriminator(_kind_of_eval),
    ] = ()
    """Sources, or the share of the training rows to hold out."""
    max_length: PositiveInt | None = None
    failure_budget: Share = 0.001
    one_source_per_batch: bool = False
    track: Track | None = None
    audio_seconds: PositiveFloat | None = None
    """These two are for sources that do not set them."""
    web_hosts: tuple[Annotated[str, Field(pattern=r"^(\*\.)?[A-Za-z0-9][A-Za-z0-9._-]*(:\d+)?$")], ...] = ()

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


class Sft(Section):
    kind: Literal["sft"]


class Taught(Section):
    """An objective with a teacher, who sees the hints between these two texts."""

    intro: str = "\nUse these hints without mentioning them:\n"
    transition: str = "\nNow answer the question yourself."

    @property
    def other_model(self) -> Pretrained | None:
        """The teacher, unless it comes from the student's own model."""
        teacher = getattr(self, "teacher", None)
        return teacher if isinstance(teacher, Pretrained) else None


class Distill(Taught):
    """Match a teacher's next-token distribution on the student's own target tokens."""

    kind: Literal["distill"]
    teacher: Annotated[Pretrained, BeforeValidator(_path_alone)] | None = None
    temperature: PositiveFloat = 1.0
    top_k: PositiveInt = 24
    tail: Literal["bucket", "drop"] = "bucket"
    """`bucket` makes all other tokens one more entry; `drop` renormalises over the top K."""
    kd_weight: PositiveFloat = 0.5
    ce_weight: NonNegativeFloat = 1.0
    weighting: Literal["sensitivity", "uniform"] = "sensitivity"


def _kind_of_teacher(value: Any) -> str:
    return "own" if value in ("ema", "self", "fixed") else "other"


class OnPolicy(Taught):
    """Match a teacher's next-token distribution on tokens that the student draws."""

    kind: Literal["on_policy"]
    teacher: Annotated[
        Annotated[Literal["ema", "self", "fixed"], Tag("own")]
        | Annotated[Pretrained, BeforeValidator(_path_alone), Tag("other")],
        Discriminator(_kind_of_teacher),
    ] = "ema"
    ema_decay: Share = 0.995
    loss: Literal["jsd", "reverse_kl"] = "jsd"
    beta: Annotated[float, Field(ge=0, le=1)] = 0.5
    temperature: PositiveFloat = 1.0
    top_k: NonNegativeInt = 256
    clip: NonNegativeFloat = 0.05
    """Of each vocabulary entry's part. For this and `top_k`, 0 is none."""
    kd_weight: PositiveFloat = 1.0
    ce_weight: NonNegativeFloat = 0.0
    """On the reference answers, where rows have them."""
    samples_per_prompt: PositiveInt = 1
    sampling_temperature: NonNegativeFloat = 1.0
    max_new_tokens: PositiveInt = 1024
    min_new_tokens: NonNegativeInt = 0
    noise: bool = False

    @model_validator(mode="after")
    def can_learn(self) -> Self:
        if self.min_new_tokens > self.max_new_tokens:
            raise ValueError("min_new_tokens is above max_new_tokens.")
        if self.top_k == 1 and self.loss == "jsd":
            raise ValueError("over one entry the loss is always zero. Raise top_k, or set it to 0 for all.")
        return self


class Mining(Section):
    negatives: Annotated[int, Field(ge=1, le=1024)] = 4
    margin: Annotated[float, Field(ge=0, lt=2)] = 0.0
    """How far below the row's own target a negative's cosine must lie."""


class Contrastive(Section):
    """Tell each query's target from all other targets and negatives in the step."""

    kind: Literal["contrastive"]
    pooling: Pooling | None = None
    query_prompt: str | None = None
    target_prompt: str | None = None
    """Each of these three is by default the starting model's own."""
    temperature: PositiveFloat = 0.02
    symmetric: bool = False
    hardness: NonNegativeFloat = 0.0
    query_chunk: PositiveInt | None = None
    target_chunk: PositiveInt | None = None
    """Items in one pass, at most."""
    mine: Mining | None = None


class Train(Section):
    epochs: PositiveInt | None = None
    steps: PositiveInt | None = None
    batch_size: PositiveInt = 16
    lr: PositiveFloat | None = None
    min_lr: NonNegativeFloat = 0.0
    schedule: Literal["cosine", "linear", "constant"] = "cosine"
    warmup_steps: NonNegativeInt | None = None
    betas: tuple[Share, Share] = (0.9, 0.95)
    eps: PositiveFloat = 1e-8
    weight_decay: NonNegativeFloat = 0.0
    decay_only: Annotated[tuple[str, ...], Field(min_length=1)] | None = None
    """Parts of names. By default, every parameter that `decay_except` leaves."""
    decay_except: tuple[str, ...] | None = None
    """Parts of names. By default, biases and norms: whatever has one dimension."""
    optimizer: Literal["adamw", "host_adamw", "muon"] = "adamw"
    group_lr: dict[Group, PositiveFloat] = {}
    muon_lr: PositiveFloat | None = None
    clip: NonNegativeFloat = 1.0
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    checkpoint_steps: PositiveInt = 100
    checkpoint_epochs: PositiveInt | None = None
    checkpoint_minutes: PositiveFloat = 30
    keep_checkpoints: PositiveInt = 2
    parallelism: Literal["auto", Parallelism] = "auto"
    activation_checkpointing: bool | PositiveInt = False
    """A number n recomputes every n-th layer."""
    micro_batch_tokens: PositiveInt | None = None
    validation_steps: PositiveInt | None = None
    validation_rows: PositiveInt = 64

    @model_validator(mode="after")
    def length_is_given_once(self) -> Self:
        if self.epochs and self.steps:
            raise ValueError("give epochs or steps, not both. Set the other to null.")
        return self

    @model_validator(mode="after")
    def muon_lr_has_its_optimizer(self) -> Self:
        if self.muon_lr and self.optimizer != "muon":
            raise ValueError("muon_lr has no effect without optimizer: muon.")
        return self


class Gate(Section):
    metric: Metric = "accuracy"
    min: float | None = None
    max: float | None = None

    @model_validator(mode="after")
    def has_a_bound(self) -> Self:
        if self.min is None and self.max is None:
            raise ValueError("give min, max or both.")
        if self.metric not in get_args(ErrorMetric) and (self.min or 0) > 1:
            raise ValueError(f"{self.metric} is a share of at most 1. Write 60% as 0.6.")
        return self


class Evaluate(Section):
    max_new_tokens: PositiveInt = 1024
    min_new_tokens: NonNegativeInt = 0
    batch_size: PositiveInt = 64
    numeric_tolerance: Share = 0.0
    examples: NonNegativeInt = 24
    gate: Gate | None = None
    promote_to: Promoted | None = None
    promote_if: Literal["not_worse", "better", "always"] = "not_worse"

    @model_validator(mode="after")
    def bounds_are_in_order(self) -> Self:
        if self.min_new_tokens > self.max_new_tokens:
            raise ValueError("min_new_tokens is above max_new_tokens.")
        return self


class Cache(Section):
    path: Location | None = None
    gigabytes: NonNegativeFloat = 20


class Recipe(Section):
    name: Annotated[str, Field(pattern=rf"^{NAME}(\{{inputs\}}[A-Za-z0-9._-]*)?$", max_length=120)]
    store: Location
    model: Student
    data: Data
    objective: Annotated[Sft | Distill | OnPolicy | Contrastive | Action, Field(discriminator="kind")]
    train: Train = Train()
    evaluate: Evaluate = Evaluate()
    cache: Cache = Cache()
    cluster: Cluster = Cluster()

    @model_validator(mode="before")
    @classmethod
    def a_policy_has_lora_unless_told(cls, values: Any) -> Any:
        model, objective = (values.get(key) if isinstance(values, dict) else None for key in ("model", "objective"))
        if not isinstance(model, dict) or not isinstance(objective, dict):
            return values
        lora, acts = model.get("lora"), objective.get("kind") == "action"
        if lora is (None if acts else False):
            return values | {"model": model | {"lora": {} if acts else None}}
        return values

    @field_validator("evaluate", mode="before")
    @classmethod
    def gate_takes_the_headline(cls, values: Any, known: ValidationInfo) -> Any:
        gate = values.get("gate") if isinstance(values, dict) else None
        metric = {"contrastive": "precision_at_1", "action": "action_l1"}.get(
            getattr(known.data.get("objective"), "kind", "")
        )
        if isinstance(gate, dict) and metric:
            return values | {"gate": {"metric": metric} | gate}
        return values

    @model_validator(mode="after")
    def gate_can_be_judged(self) -> Self:
        gate = self.evaluate.gate
        if (gate or self.evaluate.promote_to) and not self.data.eval:
            raise ValueError("evaluate.gate and evaluate.promote_to need rows in data.eval.")
        if gate and "kl" in gate.metric and not isinstance(self.objective, Taught):
            raise ValueError(
                f"evaluate.gate.metric {gate.metric} needs a teacher: objective.kind distill or on_policy."
            )
        if gate and gate.metric in get_args(ActionMetric) and not isinstance(self.objective, Action):
            raise ValueError(f"evaluate.gate.metric {gate.metric} needs objective.kind action.")
        retrieves = isinstance(self.objective, Contrastive)
        if gate and retrieves != (gate.metric in get_args(RetrievalMetric)):
            advice = f"Use one of {', '.join(get_args(RetrievalMetric))}." if retrieves else "It is for contrastive."
            raise ValueError(f"evaluate.gate.metric {gate.metric} does not suit {self.objective.kind}. {advice}")
        return self

    @model_validator(mode="after")
    def sources_suit_the_objective(self) -> Self:
        retrieves = isinstance(self.objective, Contrastive)
        for key, number, source in self.data.sources:
            unsuited = ["format"] if source.format and retrieves != (source.format == "pairs") else []
            unsuited += [name for name in _FOR_CONVERSATIONS if retrieves and getattr(source, name)]
            for name in unsuited:
                raise ValueError(f"data.{key}.{number}.{name} does not suit objective.kind {self.objective.kind}.")
        return self

    @model_validator(mode="after")
    def training_has_what_it_names(self) -> Self:
        if self.train.validation_steps and not self.data.eval:
            raise ValueError("train.validation_steps needs rows in data.eval.")
        for group in self.train.group_lr.keys() & set(self.model.freeze):
            raise ValueError(f"train.group_lr.{group} has no effect while model.freeze holds {group}.")
        return self

    @property
    def collects(self) -> bool:
        objective = self.objective
        return isinstance(objective, Distill | Action) or (
            isinstance(objective, Contrastive) and objective.mine is not None
        )

    @property
    def lr(self) -> float:
        if self.model.audio and {"vision", "audio", "projector", "language"} <= set(self.model.freeze):
            return self.train.lr or 1e-3
        return self.train.lr or (2e-4 if self.model.lora else 1e-5)
