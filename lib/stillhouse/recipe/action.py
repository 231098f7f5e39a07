"""The keys for robot data and policies."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator

from stillhouse.recipe.section import Section

Horizon = Annotated[int, Field(ge=1, le=256)]


def _named(default: str) -> BeforeValidator:
    """Columns alone are one group."""

    def groups(value: Any) -> Any:
        named = value if isinstance(value, dict) else {default: value}
        return {name: [columns] if isinstance(columns, str) else columns for name, columns in named.items()}

    return BeforeValidator(groups)


_Groups = dict[Annotated[str, Field(pattern=r"^\w[\w.-]*$")], Annotated[tuple[str, ...], Field(min_length=1)]]


class Robot(Section):
    name: str | None = None
    """Sources of one name share a normaliser. A held-out data set in another folder needs that of its training data,
    with the same cameras and groups in the same order, and a renamed folder needs its old one. By default, the
    folder's."""
    action: Annotated[_Groups, _named("action")] | None = None
    """Named groups of degrees of freedom. Each is a column, a part such as `action[0:6]` or `action[6]`, or a list of
    those. By default, the column `action`."""
    state: Annotated[_Groups, _named("state")] | None = None
    """Likewise, and `{}` is none. By default, each column that starts with `observation.state` is a group named by the
    end of its name."""
    cameras: tuple[str, ...] | None = None
    """Their columns. By default, all."""
    episodes: tuple[NonNegativeInt, PositiveInt] | None = None
    """`[first, after the last]`. For several ranges, name the folder in several sources. By default, all."""
    stride: PositiveInt = 1
    """Every n-th frame is a row. Chunks keep every step."""


class Discrete(Section):
    horizon: Horizon | None = None
    """The steps that tokens stand for. By default, all."""
    groups: Annotated[tuple[str, ...], Field(min_length=1)] | None = None
    """Likewise the groups. If a discrete decoder leaves steps or groups out, flow supplies them."""
    vocabulary: Annotated[int, Field(ge=1, le=1 << 15)] = 1024
    """Of FAST, at most: a merge must occur 32 times. Every single coefficient has a token whatever this is."""
    window: PositiveInt = 4
    """Of the residual quantiser: the steps in a window."""
    quantisers: Annotated[int, Field(ge=1, le=16)] = 4
    """Its levels."""
    codes: Annotated[int, Field(ge=2, le=4096)] = 64
    """On each level."""


class Action(Section):
    """[A policy](robots.md): predict a robot's next actions from its cameras, its state and its task."""

    kind: Literal["action"]
    decoder: Literal["flow", "autoregressive", "diffusion"] = "flow"
    """Or `autoregressive` or `diffusion`."""
    horizon: Horizon = 32
    """Steps in a chunk."""
    discrete: Discrete = Discrete()
    """The tokenisers."""
    flow_weight: NonNegativeFloat | None = None
    """Of the term `flow`. By default, 1 where the decoder needs it, and else 0."""
    token_weight: NonNegativeFloat | None = None
    """Likewise of `action_ce`. With both, both are trained; beside `flow`, the tokens are FAST's."""
    ce_weight: NonNegativeFloat = 1.0
    """Of the rows of text."""
    noise_draws: Annotated[int, Field(ge=1, le=64)] = 4
    """Flow blocks after each prompt in training. They cost far less than as many rows."""
    denoising_steps: Annotated[int, Field(ge=1, le=1000)] = 10
    """Of flow and of diffusion."""
    expert_width: PositiveInt | None = None
    """The inner width of the expert's MLPs. By default, the model's width."""
    expert_attention: bool = False
    """Gives it its own attention projections too, starting from the model's."""

    @property
    def acts_by_flow(self) -> bool:
        """Wholly, or in the degrees of freedom and the steps that the tokens leave out."""
        return self.decoder == "flow" or self.discrete.groups is not None or self.discrete_horizon < self.horizon

    @property
    def weights(self) -> dict[str, float]:
        """Of the terms that are trained."""
        flow = float(self.acts_by_flow) if self.flow_weight is None else self.flow_weight
        tokens = float(self.decoder != "flow") if self.token_weight is None else self.token_weight
        return {name: weight for name, weight in {"flow": flow, "action_ce": tokens}.items() if weight}

    @property
    def discrete_horizon(self) -> int:
        return self.discrete.horizon or self.horizon

    @property
    def longest_horizon(self) -> int:
        return max(self.horizon, self.discrete_horizon)

    @model_validator(mode="after")
    def what_acts_is_trained(self) -> Self:
        if self.acts_by_flow and "flow" not in self.weights:
            raise ValueError("flow_weight is 0, and the policy acts by flow.")
        if self.decoder != "flow" and "action_ce" not in self.weights:
            raise ValueError(f"token_weight is 0, and the {self.decoder} decoder acts by tokens.")
        if self.decoder != "flow" and self.discrete_horizon > self.horizon:
            raise ValueError(f"the {self.decoder} decoder acts for horizon steps, so discrete.horizon cannot be more.")
        return self
