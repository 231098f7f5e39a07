"""The recipe's `objective` section. That of policies is in `action.py`."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Discriminator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    Tag,
    model_validator,
)

from stillhouse.recipe.model import Pretrained
from stillhouse.recipe.section import Section, Share, path_alone

Pooling = Literal["last", "mean"]


class Sft(Section):
    """[Fine-tuning](fine-tuning.md): cross-entropy on the assistant's turns. It has no further keys."""

    kind: Literal["sft"]


class Taught(Section):
    """An objective with a teacher, who sees the hints between these two texts."""

    intro: str = "\nUse these hints without mentioning them:\n"
    """The [wording](distillation.md#wording) before the hints."""
    transition: str = "\nNow answer the question yourself."
    """The wording after them."""

    @property
    def other_model(self) -> Pretrained | None:
        """The teacher, unless it comes from the student's own model."""
        teacher = getattr(self, "teacher", None)
        return teacher if isinstance(teacher, Pretrained) else None


class Distill(Taught):
    """[Distillation](distillation.md): match a teacher's next-token distribution on the rows' own answers."""

    kind: Literal["distill"]
    teacher: Annotated[Pretrained, BeforeValidator(path_alone)] | None = None
    """Another model with the same vocabulary: a path, or `{path, revision, processor}`. It inherits `model.processor`.
    By default, the student's starting model."""
    temperature: PositiveFloat = 1.0
    """Of both distributions."""
    top_k: PositiveInt = 24
    """Log-probabilities stored for each token."""
    tail: Literal["bucket", "drop"] = "bucket"
    """`bucket` treats all other tokens as one entry, and `drop` renormalises over the top K."""
    kd_weight: PositiveFloat = 0.5
    """Of the divergence from the teacher."""
    ce_weight: NonNegativeFloat = 1.0
    """Of cross-entropy. 0 distils alone."""
    weighting: Literal["sensitivity", "uniform"] = "sensitivity"
    """`sensitivity` weighs each token by how far the hints move the teacher. Or `uniform`."""


def _kind_of_teacher(value: Any) -> str:
    return "own" if value in ("ema", "self", "fixed") else "other"


class OnPolicy(Taught):
    """[On-policy distillation](on-policy.md): match that distribution on tokens that the student draws."""

    kind: Literal["on_policy"]
    teacher: Annotated[
        Annotated[Literal["ema", "self", "fixed"], Tag("own")]
        | Annotated[Pretrained, BeforeValidator(path_alone), Tag("other")],
        Discriminator(_kind_of_teacher),
    ] = "ema"
    """`ema`: a moving average of the student. `self`: the student as it is. `fixed`: the student as it started. These
    copy only the trainable weights. Or another model, as for `distill`, which each device holds whole."""
    ema_decay: Share = 0.995
    """The average's own share at each step. The average is checkpointed."""
    loss: Literal["jsd", "reverse_kl"] = "jsd"
    """Or `reverse_kl`. Both are [defined here](on-policy.md#the-loss)."""
    beta: Annotated[float, Field(ge=0, le=1)] = 0.5
    """The teacher's share of the mixture."""
    temperature: PositiveFloat = 1.0
    """Of both distributions."""
    top_k: NonNegativeInt = 256
    """The teacher's likeliest tokens, over which the loss runs. 0 is all."""
    clip: NonNegativeFloat = 0.05
    """Of each token's part in the loss at a position. 0 is none."""
    kd_weight: PositiveFloat = 1.0
    """Of that loss."""
    ce_weight: NonNegativeFloat = 0.0
    """Of cross-entropy on the rows' own answers, where they have any."""
    samples_per_prompt: PositiveInt = 1
    """`train.batch_size` counts prompts."""
    sampling_temperature: NonNegativeFloat = 1.0
    """0 is greedy."""
    max_new_tokens: PositiveInt = 1024
    """A completion also ends where the teacher's context or `data.max_length` does."""
    min_new_tokens: NonNegativeInt = 0
    """Until then, no end token is drawn."""
    noise: bool = False
    """The control: the teacher's encoder gets standard normal noise for each privileged picture, and privileged text is
    left out. On the [generic path](models.md#any-other-model), it gets a picture of noise."""

    @model_validator(mode="after")
    def can_learn(self) -> Self:
        if self.min_new_tokens > self.max_new_tokens:
            raise ValueError("min_new_tokens is above max_new_tokens.")
        if self.top_k == 1 and self.loss == "jsd":
            raise ValueError("over one entry the loss is always zero. Raise top_k, or set it to 0 for all.")
        return self


class Mining(Section):
    negatives: Annotated[int, Field(ge=1, le=1024)] = 4
    """For each row, at most."""
    margin: Annotated[float, Field(ge=0, lt=2)] = 0.0
    """How far below the row's own target a negative's cosine must lie."""


class Contrastive(Section):
    """[Retrieval](retrieval.md): tell each query's target from all other targets and negatives in the step."""

    kind: Literal["contrastive"]
    pooling: Pooling | None = None
    """An item is rendered as a user's turn and the opening of the reply. Its vector is the final state of the `last`
    token, or the `mean` over all, at length 1. By default, the starting model's own, or else `last`."""
    query_prompt: str | None = None
    """Put directly before the text of every query. Unlike an instruction, it is saved with the model. By default, the
    starting model's own."""
    target_prompt: str | None = None
    """Likewise for targets."""
    temperature: PositiveFloat = 0.02
    """Cosines are divided by it."""
    symmetric: bool = False
    """Averages the loss with that of finding each target's query."""
    hardness: NonNegativeFloat = 0.0
    """Adds this multiple of a negative's cosine to its logit, without a gradient. LLaVE uses 9."""
    query_chunk: PositiveInt | None = None
    """Queries in one pass, at most. Without chunks, queries and targets share passes of `train.micro_batch_tokens`.
    They change memory and speed, not the result."""
    target_chunk: PositiveInt | None = None
    """Likewise for targets."""
    mine: Mining | None = None
    """`mine: {}` makes `collect` [mine negatives](retrieval.md#hard-negatives)."""
