"""A report: every prediction, the figures and the page."""

import tempfile
from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from stillhouse.data.dataset import Dataset
from stillhouse.evaluation.gate import judge, judge_against
from stillhouse.evaluation.metrics import Graded
from stillhouse.evaluation.page import render_page
from stillhouse.evaluation.summary import summarise
from stillhouse.recipe.evaluate import Evaluate
from stillhouse.store import StorePath
from stillhouse.store.documents import FORMAT_VERSION


def build_report(
    place: StorePath, heading: dict[str, Any], rows: Iterable[Graded], data: Dataset, settings: Evaluate
) -> dict[str, Any]:
    """`heading` names the `rival` run if the rows have the role `promoted`.

    Writes predictions.jsonl and report.html under `place`, and returns the content of report.json.
    """
    with tempfile.NamedTemporaryFile() as predictions:
        summary = summarise(rows, settings.examples, predictions)
        predictions.flush()
        (place / "predictions.jsonl").upload(Path(predictions.name))
    judged = summary.metrics["trained" if "trained" in summary.metrics else "model"]
    report = {
        "format_version": FORMAT_VERSION,
        **heading,
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "files": data.files,
        "rows": len(data),
        "skipped_rows": len(data.failures),
        "metrics": summary.metrics,
        **summary.groups,
        "gate": settings.gate and judge(settings.gate, judged),
        "comparison": summary.differences and judge_against(heading["rival"], summary.differences, settings),
    }
    curves = place / "metrics.jsonl"
    (place / "report.html").write(render_page(report, summary.examples, curves.read() if curves.exists() else b""))
    return report
