"""The recipe's `train` section."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from stillhouse.recipe.model import Group
from stillhouse.recipe.section import Section, Share

Parallelism = Literal["replicated", "sharded", "hybrid"]


class Train(Section):
    epochs: PositiveInt | None = None
    """By default, 1. An epoch's last step may be short."""
    steps: PositiveInt | None = None
    """In place of `epochs`."""
    batch_size: PositiveInt = 16
    """Samples in an optimiser step, over all ranks."""
    lr: PositiveFloat | None = None
    """The peak learning rate of AdamW. By default, 2e-4 with LoRA, 1e-3 if only new ears train, and else 1e-5."""
    min_lr: NonNegativeFloat = 0.0
    """Where the schedule ends."""
    schedule: Literal["cosine", "linear", "constant"] = "cosine"
    """Or `linear` or `constant`."""
    warmup_steps: NonNegativeInt | None = None
    """By default, 3% of the steps."""
    betas: tuple[Share, Share] = (0.9, 0.95)
    """Of AdamW."""
    eps: PositiveFloat = 1e-8
    """Likewise."""
    weight_decay: NonNegativeFloat = 0.0
    """Likewise."""
    decay_only: Annotated[tuple[str, ...], Field(min_length=1)] | None = None
    """Decay only parameters whose names contain one of these, such as `[self_attn]`."""
    decay_except: tuple[str, ...] | None = None
    """Leave out those whose names contain one of these. By default, biases and norms; [Idefics](models.md#idefics) has
    its own rule. A list replaces the default, so `[]` decays everything."""
    optimizer: Literal["adamw", "host_adamw", "muon"] = "adamw"
    """`host_adamw` gives the same result [from host memory](scaling.md#when-memory-runs-out). `muon` trains the
    matrices of linear layers and adapters with Muon (Nesterov momentum 0.95, no decay, orthogonalised in
    `model.dtype`), and the embeddings, the head and all else with AdamW."""
    group_lr: dict[Group, PositiveFloat] = {}
    """Other peak rates for unfrozen groups and for the added `ears` and `expert`, such as `{vision: 2.0e-6}`. All rates
    follow the schedule in proportion."""
    muon_lr: PositiveFloat | None = None
    """Muon's peak rate, which `group_lr` scales as it scales `lr`. By default, 0.02."""
    clip: NonNegativeFloat = 1.0
    """The gradient's largest norm. 0 turns clipping off."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """Of the order of rows, the adapters and dropout."""
    checkpoint_steps: PositiveInt = 100
    """A [checkpoint](scaling.md#checkpoints) is due after so many. SIGTERM or Ctrl-C also saves one."""
    checkpoint_epochs: PositiveInt | None = None
    """One is due after so many of these too."""
    checkpoint_minutes: PositiveFloat = 30
    """Likewise."""
    keep_checkpoints: PositiveInt = 2
    """Older ones are deleted."""
    parallelism: Literal["auto", Parallelism] = "auto"
    """Or `replicated`, `sharded` or `hybrid`. See [spreading the model](scaling.md#spreading-the-model)."""
    activation_checkpointing: bool | PositiveInt = False
    """`true` recomputes each layer in the backward pass, to save memory. A number n recomputes every n-th."""
    micro_batch_tokens: PositiveInt | None = None
    """Tokens in one pass, in all three jobs. It changes memory and speed, not the result. By default, 1,024 on a CPU,
    and what the free memory allows on a GPU."""
    validation_steps: PositiveInt | None = None
    """Every so many steps, answers and scores rows of `data.eval` with the settings of `evaluate`."""
    validation_rows: PositiveInt = 64
    """Those are the first rows, taken from each source in turn."""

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
