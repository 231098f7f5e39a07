"""A report's figures as Markdown, for a CI summary."""

import re
from typing import Any

from stillhouse.evaluation.gate import verdicts
from stillhouse.evaluation.metrics import Metrics
from stillhouse.evaluation.table import breakdowns, metric_rows
from stillhouse.store import StorePath


def render_markdown(report: dict[str, Any], place: StorePath, standing: list[str]) -> str:
    parts = [f"## {_text(report['name'])}", *map(_text, [*standing, *(text for _, text in verdicts(report))])]
    parts.append(_table(f"{report['rows']:,} held-out rows", report["metrics"]))
    parts += [_table(name, metrics) for groups in breakdowns(report).values() for name, metrics in groups.items()]
    return "\n\n".join([*parts, f"Report: {_text(str(place / 'report.html'))}"]) + "\n"


def _table(title: str, metrics: dict[str, Metrics]) -> str:
    rows = [[_text(title), *metrics], ["---", *["---:"] * len(metrics)], *metric_rows(metrics)]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _text(text: str) -> str:
    """Names come from users, and must not become links, markup or table cells."""
    return re.sub(r"[\\`*_\[\]<>|&~#!$@]|:(?=//)|(?<=www)\.", r"\\\g<0>", " ".join(text.split()))
