"""The Prometheus metrics. docs/monitoring.md describes each; the exporter adds the labels `run` and `stage`.

Counters add up over a node's ranks. Gauges are about the whole job, so rank 0 alone sets them, and one that
was never set is absent and not zero.
"""

import threading
import time
from collections import defaultdict
from typing import Any

COUNTERS = {
    "feature_cache_hits": "Pictures and clips whose features came from the cache.",
    "feature_cache_misses": "Pictures and clips that a frozen encoder had to encode.",
    "store_errors": "Requests to S3 that failed or were throttled.",
}
GAUGES = {
    "progress_done": "Rows or steps done in this phase.",
    "progress_planned": "Rows or steps in this phase.",
    "remaining_seconds": "Of this phase, at its rate so far.",
    "last_progress_timestamp_seconds": "When a row or a step was last finished, or the job started.",
    "goodput_ratio": "The share of this attempt that went into rows and steps.",
    "restarts": "Attempts at this job before this one.",
    "skipped_rows": "Rows that cannot be used.",
    "step": "The last finished step.",
    "loss": "Of the last step: the total, and each term.",
    "source_loss": "Of the last step that had rows from this source.",
    "gradient_norm": "Of the last step, before clipping.",
    "parameter_norm": "Of each group's trainable weights.",
    "learning_rate": "Of the last step.",
    "group_learning_rate": "Of each group that trains.",
    "step_seconds": "The last step's duration.",
    "data_wait_seconds": "The part of the last step spent waiting for data.",
    "checkpoint_wait_seconds": "The part of the last step spent waiting for a checkpoint.",
    "tokens_per_second": "In the last step, over all ranks.",
    "mfu_ratio": "Model FLOPs in the last step, over the devices' peak.",
    "rollout": "Of the last on-policy step: its completions, and the time in each phase.",
    "policy": "Of a policy's last step: its token accuracies, and the expert's FLOPs.",
    "peak_memory_bytes": "The largest of any rank.",
    "checkpoint_timestamp_seconds": "When the work was last safe in the store: at a commit, or the start of training.",
    "score": "A held-out metric, from validation or evaluation.",
    "gate_passed": "1 if the gate passed, and 0 if it failed.",
}
_SERIES_OF_A_GAUGE = 32

_metrics: dict[str, Any] = {}
_series: dict[str, set[tuple[str, ...]]] = defaultdict(set)
_lock = threading.Lock()
_started, _productive = time.time(), 0.0
_counting = _gauging = False


def start(gauges: bool) -> None:
    """Until this is called, nothing is recorded."""
    global _counting, _gauging
    _counting, _gauging = True, gauges
    for name in COUNTERS:
        add(name, 0)
    put("last_progress_timestamp_seconds", time.time())


def add(name: str, amount: float = 1) -> None:
    if _counting:
        _metric(name, ()).inc(amount)


def put(name: str, value: float | None, **labels: str) -> None:
    """Labels may come from a recipe, so series beyond a fixed number are dropped."""
    if not _gauging or value is None:
        return
    values = tuple(label[:63] for label in labels.values())
    if values in _series[name] or len(_series[name]) < _SERIES_OF_A_GAUGE:
        _series[name].add(values)
        metric = _metric(name, tuple(labels))
        (metric.labels(*values) if labels else metric).set(value)


def note_productive(seconds: float) -> None:
    global _productive
    _productive += seconds
    put("goodput_ratio", min(1, max(0, _productive / (time.time() - _started))))


def _metric(name: str, labels: tuple[str, ...]) -> Any:
    with _lock:
        if name not in _metrics:
            from prometheus_client import Counter, Gauge

            if name in COUNTERS:
                _metrics[name] = Counter(f"stillhouse_{name}", COUNTERS[name])
            else:
                _metrics[name] = Gauge(f"stillhouse_{name}", GAUGES[name], labels, multiprocess_mode="mostrecent")
        return _metrics[name]
