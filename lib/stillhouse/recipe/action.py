"""The keys for robot data and policies. docs/robots.md lists the same keys."""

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
    """Sources of one name share a normaliser."""
    action: Annotated[_Groups, _named("action")] | None = None
    state: Annotated[_Groups, _named("state")] | None = None
    cameras: tuple[str, ...] | None = None
    episodes: tuple[NonNegativeInt, PositiveInt] | None = None
    """The first, and the one after the last."""
    stride: PositiveInt = 1


class Discrete(Section):
    horizon: Horizon | None = None
    groups: Annotated[tuple[str, ...], Field(min_length=1)] | None = None
    vocabulary: Annotated[int, Field(ge=1, le=1 << 15)] = 1024
    """Of FAST. The other three are of the residual quantiser."""
    window: PositiveInt = 4
    quantisers: Annotated[int, Field(ge=1, le=16)] = 4
    codes: Annotated[int, Field(ge=2, le=4096)] = 64


class Action(Section):
    """Predict a robot's next actions from its cameras, its state and its task."""

    kind: Literal["action"]
    decoder: Literal["flow", "autoregressive", "diffusion"] = "flow"
    horizon: Horizon = 32
    discrete: Discrete = Discrete()
    flow_weight: NonNegativeFloat | None = None
    token_weight: NonNegativeFloat | None = None
    """Each is by default 1 where the decoder needs it, and else 0."""
    ce_weight: NonNegativeFloat = 1.0
    noise_draws: Annotated[int, Field(ge=1, le=64)] = 4
    denoising_steps: Annotated[int, Field(ge=1, le=1000)] = 10
    expert_width: PositiveInt | None = None
    expert_attention: bool = False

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
