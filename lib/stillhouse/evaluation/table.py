"""Metrics as rows of text, for the terminal and for the page."""

from typing import Any

from stillhouse.evaluation.metrics import Metrics

_ROWS = (
    ("action_l1", "Action L1", "{:.4g}"),
    ("action_mse", "Action MSE", "{:.4g}"),
    *((f"action_within_{limit}", f"Steps within {limit}", "{:.1%}") for limit in (0.05, 0.1, 0.2, 0.4)),
    ("trajectory_mean", "Mean distance", "{:.4g}"),
    ("trajectory_final", "Final distance", "{:.4g}"),
    ("trajectory_dtw", "DTW", "{:.4g}"),
    ("trajectory_frechet", "Fréchet distance", "{:.4g}"),
    ("token_accuracy", "Token accuracy", "{:.1%}"),
    ("point_distance", "Pointing distance", "{:.1f}"),
    ("point_parse_rate", "Points parsed", "{:.1%}"),
    ("accuracy", "Accuracy", "{:.1%}"),
    ("accuracy_interval", "95% interval", "{0[0]:.0%} to {0[1]:.0%}"),
    ("precision_at_1", "Precision@1", "{:.1%}"),
    ("precision_at_1_interval", "95% interval", "{0[0]:.0%} to {0[1]:.0%}"),
    ("recall_at_5", "Recall@5", "{:.1%}"),
    ("recall_at_10", "Recall@10", "{:.1%}"),
    ("mrr", "MRR", "{:.3f}"),
    ("ndcg_at_10", "nDCG@10", "{:.3f}"),
    ("candidates", "Ranked among", "{:,.0f}"),
    ("success_rate", "Success", "{:.1%}"),
    ("valid_action_rate", "Valid actions", "{:.1%}"),
    ("angular_error", "Angular error", "{:.1f}°"),
    ("wer", "Word error rate", "{:.1%}"),
    ("parse_rate", "Parse rate", "{:.1%}"),
    ("cut_off_rate", "Cut off", "{:.1%}"),
    ("loss", "Held-out loss", "{:.3f}"),
    ("kl", "KL from teacher", "{:.3f}"),
    ("kl_closed", "Gap closed", "{:.1%}"),
    ("answer_kl", "KL on the answer", "{:.3f}"),
    ("answer_kl_closed", "Gap closed on the answer", "{:.1%}"),
)
_BREAKDOWNS = {"sources": "source", "tracks": "track", "tasks": "task", "tasks_by_track": "task and track"}
_MOST_GROUPS = 200
_IN_PARTS = ("action_l1", "action_mse", "token_accuracy")
"""These are also shown for each group of degrees of freedom, or for each quantiser."""


def breakdowns(report: dict[str, Any]) -> dict[str, dict[str, dict[str, Metrics]]]:
    """Those that are worth showing, by title."""
    shown = {kind: groups for kind in _BREAKDOWNS if 1 < len(groups := report.get(kind, ())) <= _MOST_GROUPS}
    if not {"tracks", "tasks"} <= shown.keys():
        shown.pop("tasks_by_track", None)
    return {f"By {_BREAKDOWNS[kind]}": groups for kind, groups in shown.items()}


def shown(key: str, value: Any) -> str:
    return "" if value is None else next(form for name, _, form in _ROWS if name == key.partition("/")[0]).format(value)


def metric_rows(metrics: dict[str, Metrics]) -> list[list[str]]:
    """A label and then a cell for each role."""
    labels: dict[str, str] = {}
    for key, label, _ in _ROWS:
        parts = (name for figures in metrics.values() for name in figures if name.startswith(f"{key}/"))
        labels |= {key: label} | {name: f"{label}: {name.partition('/')[2]}" for name in parts if key in _IN_PARTS}
    rows = [[label, *(shown(key, figures.get(key)) for figures in metrics.values())] for key, label in labels.items()]
    return [row for row in rows if any(row[1:])]
