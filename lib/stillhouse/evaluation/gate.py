"""The threshold that a model must meet, and the pointer to the model that last met it."""

from typing import Any

from stillhouse.errors import GateError
from stillhouse.evaluation.metrics import Metrics
from stillhouse.recipe.schema import Gate
from stillhouse.store import StorePath, write_document


def judge(gate: Gate, metrics: Metrics) -> dict[str, Any]:
    """A metric that could not be measured fails."""
    value = metrics.get(gate.metric)
    passed = value is not None and (gate.min is None or value >= gate.min) and (gate.max is None or value <= gate.max)
    return {**gate.model_dump(exclude_none=True), "value": value, "passed": passed}


def describe(verdict: dict[str, Any]) -> str:
    value = "undefined" if verdict["value"] is None else f"{verdict['value']:.4g}"
    bounds = [f"{words} {verdict[key]:g}" for key, words in (("min", "at least"), ("max", "at most")) if key in verdict]
    outcome = "passed" if verdict["passed"] else "failed"
    return f"The gate {outcome}: {verdict['metric']} is {value} and must be {' and '.join(bounds)}."


def enforce(verdict: dict[str, Any] | None) -> None:
    if verdict and not verdict["passed"]:
        raise GateError(describe(verdict))


def promote(store: StorePath, name: str, model: StorePath, report: dict[str, Any]) -> None:
    pointer = {"run": report["name"], "model": model.below(store), "metrics": report["metrics"]["trained"]}
    write_document(store / f"models/{name}/current.json", pointer)
