"""The recipe's `evaluate` section."""

from typing import Literal, Self, get_args

from pydantic import NonNegativeInt, PositiveInt, model_validator

from stillhouse.recipe.section import Promoted, Section, Share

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


class Gate(Section):
    metric: Metric = "accuracy"
    """For `contrastive` the default is `precision_at_1`, and for `action` it is `action_l1`."""
    min: float | None = None
    """Its least value."""
    max: float | None = None
    """Its largest value. A gate needs one of the two."""

    @model_validator(mode="after")
    def has_a_bound(self) -> Self:
        if self.min is None and self.max is None:
            raise ValueError("give min, max or both.")
        if self.metric not in get_args(ErrorMetric) and (self.min or 0) > 1:
            raise ValueError(f"{self.metric} is a share of at most 1. Write 60% as 0.6.")
        return self


class Evaluate(Section):
    max_new_tokens: PositiveInt = 1024
    """An answer's length, at most."""
    min_new_tokens: NonNegativeInt = 0
    """And at least."""
    batch_size: PositiveInt = 64
    """Rows generated together, at most."""
    numeric_tolerance: Share = 0.0
    """0.05 accepts a number within 5% of the reference."""
    examples: NonNegativeInt = 24
    """Rows shown in the report."""
    gate: Gate | None = None
    """What the trained model must reach. See [evaluation](evaluation.md#gate-and-promotion)."""
    promote_to: Promoted | None = None
    """On a pass, points `models/<name>/current.json` at this run's model."""
    promote_if: Literal["not_worse", "better", "always"] = "not_worse"
    """How it must compare with the promoted model. Or `better`, or `always`."""

    @model_validator(mode="after")
    def bounds_are_in_order(self) -> Self:
        if self.min_new_tokens > self.max_new_tokens:
            raise ValueError("min_new_tokens is above max_new_tokens.")
        return self
