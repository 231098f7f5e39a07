"""What a model must meet: a threshold, and a comparison with the promoted model."""

from typing import Any, get_args

from stillhouse.errors import GateError
from stillhouse.evaluation.metrics import Metrics, headline
from stillhouse.recipe.evaluate import ErrorMetric, Evaluate, Gate

Report = dict[str, Any]


def judge(gate: Gate, metrics: Metrics) -> dict[str, Any]:
    """A metric that could not be measured fails."""
    value = metrics.get(gate.metric)
    passed = value is not None and (gate.min is None or value >= gate.min) and (gate.max is None or value <= gate.max)
    return {**gate.model_dump(exclude_none=True), "value": value, "passed": passed}


def judge_against(rival: str, differences: dict[str, dict[str, Any]], settings: Evaluate) -> dict[str, Any]:
    """By the gate's metric. Loss stands in for a divergence, because the rival may have had another teacher."""
    metric = settings.gate.metric if settings.gate else headline(differences)
    metric = metric if metric in differences else "loss"
    low, high = differences[metric]["interval"]
    better, worse = (high < 0, low > 0) if metric in get_args(ErrorMetric) else (low > 0, high < 0)
    passed = {"not_worse": not worse, "better": better, "always": True}[settings.promote_if]
    outcome = "better" if better else "worse" if worse else "not clearly better or worse"
    return {"run": rival, "metric": metric, "outcome": outcome, "passed": passed, "differences": differences}


def has_passed(report: Report) -> bool:
    return all(passed for passed, _ in verdicts(report))


def verdicts(report: Report) -> list[tuple[bool, str]]:
    found = []
    if gate := report["gate"]:
        value = "undefined" if gate["value"] is None else f"{gate['value']:.4g}"
        bounds = [f"{words} {gate[key]:g}" for key, words in (("min", "at least"), ("max", "at most")) if key in gate]
        found.append((gate["passed"], f"{gate['metric']} is {value} and must be {' and '.join(bounds)}"))
    if against := report.get("comparison"):
        gap = against["differences"][against["metric"]]
        figures = "{:+.4g} (95% interval {:+.4g} to {:+.4g})".format(gap["difference"], *gap["interval"])
        text = f"against the promoted {against['run']}, {against['metric']} differs by {figures}: {against['outcome']}"
        found.append((against["passed"], text))
    met = "The gate passed" if all(passed for passed, _ in found) else "Met"
    return [(passed, f"{met if passed else 'The gate failed'}: {text}.") for passed, text in found]


def enforce(report: Report) -> None:
    if failures := [text for passed, text in verdicts(report) if not passed]:
        raise GateError(" ".join(failures))
