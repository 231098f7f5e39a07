"""A whole recipe, and the rules that span its sections. The keys' docstrings become docs/recipe.md."""

from typing import Annotated, Any, Self, get_args

from pydantic import Field, NonNegativeFloat, ValidationInfo, field_validator, model_validator

from stillhouse.recipe.action import Action
from stillhouse.recipe.cluster import Cluster
from stillhouse.recipe.data import Data
from stillhouse.recipe.evaluate import ActionMetric, Evaluate, RetrievalMetric
from stillhouse.recipe.model import Student
from stillhouse.recipe.objectives import Contrastive, Distill, OnPolicy, Sft, Taught
from stillhouse.recipe.section import NAME, Location, Section
from stillhouse.recipe.train import Train

_FOR_CONVERSATIONS = ("system", "frames", "boxes", "interleaved", "mimicit")


class Cache(Section):
    path: Location | None = None
    """Where a frozen encoder's outputs are kept: a folder, or `s3://` to share them between machines. By default,
    `features` in the [cache folder](commands.md#the-cache-folder)."""
    gigabytes: NonNegativeFloat = 20
    """When full, the cache keeps what it has and takes no more. 0 turns it off."""


class Recipe(Section):
    name: Annotated[str, Field(pattern=rf"^{NAME}(\{{inputs\}}[A-Za-z0-9._-]*)?$", max_length=120)]
    """The run's name: letters, digits, `.`, `_` and `-`. In `charts-{inputs}`, `{inputs}` becomes a digest of the
    settings, models and training rows, so any change starts a new run. Finding that name reads the rows and the weights
    once, also in `check` and `status`."""
    store: Location
    """A folder or `s3://bucket/prefix`. See [the store](store.md)."""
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
