"""The pages: each is one file, with no script and no outside resource. Jinja escapes all text from the data."""

import base64
import io
import json
from collections.abc import Iterator
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader
from matplotlib.figure import Figure

from stillhouse.data.audio import Clip, encode_sound
from stillhouse.data.images import Picture
from stillhouse.evaluation.diagnosis import Shift, verdict
from stillhouse.evaluation.gate import verdicts
from stillhouse.evaluation.metrics import Graded, Metrics, headline
from stillhouse.evaluation.table import breakdowns, metric_rows, shown
from stillhouse.store.documents import FORMAT_VERSION

_THUMBNAIL = (480, 360)
_EXCERPT_SECONDS, _EXCERPT_RATE = 30, 16_000
_POINTS = 500
_COMPLETIONS = 8
_CURVES = (
    ("Training loss", {"loss": "loss", "ce": "cross-entropy", "kd": "distillation"}),
    ("Action terms", {"flow": "flow matching", "action_ce": "tokens"}),
    ("Gradient norm", {"grad_norm": "gradient norm"}),
    ("Learning rate", {"lr": "learning rate"}),
    ("Completion length", {"completion_tokens": "tokens"}),
    ("Entropy", {"entropy": "nats"}),
    ("Share cut off", {"cut_off_rate": "share"}),
    ("Seconds in a step", {f"{phase}_seconds": phase for phase in ("sampling", "scoring", "training")}),
)


def render_page(report: dict[str, Any], examples: list[Graded], metrics_lines: bytes) -> bytes:
    steps = [json.loads(line) for line in metrics_lines.splitlines()]
    drawn = [step for step in steps if "example" in step]
    return _render(
        "page.html",
        report=report,
        examples=examples,
        curves={title: _curve(steps, series) for title, series in _CURVES if steps and series.keys() & steps[0].keys()},
        completions=_spread_out(drawn, _COMPLETIONS),
        metric_rows=metric_rows,
        breakdowns=breakdowns(report),
        bars=_bars(report["metrics"]),
        trajectories=_trajectories,
        verdicts=verdicts(report),
    )


def render_diagnosis(report: dict[str, Any], shifts: list[Shift], examples: int) -> bytes:
    return _render("diagnosis.html", report=report, shifts=_spread_out(shifts, examples), verdict=verdict, darkest=3)


def _render(name: str, **values: Any) -> bytes:
    template = Environment(loader=PackageLoader("stillhouse.evaluation", "."), autoescape=True).get_template(name)
    values |= {"format_version": FORMAT_VERSION, "thumbnail": _thumbnail, "excerpt": _excerpt}
    return template.render(values).encode(errors="replace")


def _bars(metrics: dict[str, Metrics]) -> list[tuple[str, float, str]]:
    name = headline(next(iter(metrics.values())))
    whole = max(figures[name] for figures in metrics.values()) or 1 if name == "action_l1" else 1
    return [(role, figures[name] / whole, shown(name, figures[name])) for role, figures in metrics.items()]


def _trajectories(example: Graded) -> Iterator[tuple[str, str, str]]:
    """For each degree of freedom: its name and range, and the points of the recorded and the predicted line."""
    assert example.sample.motion
    recorded = np.array(example.facts["reference"], float)
    predicted = np.array((example.marks.get("trained") or example.marks["model"]).line["actions"])
    names = [f"{name} {number}" for name, width in example.sample.motion.body.action for number in range(width)]
    for name, *lines in zip(names, recorded.T, predicted.T, strict=True):
        low, high = np.nanmin(np.concatenate(lines)), np.nanmax(np.concatenate(lines))
        across, up = 100 / max(1, len(predicted) - 1), 50 / (high - low or 1)
        first, second = (
            " ".join(f"{step * across:.1f},{(high - y) * up:.1f}" for step, y in enumerate(line) if not np.isnan(y))
            for line in lines
        )
        yield f"{name}: {low:.2g} to {high:.2g}", first, second


def _spread_out(items: list[Any], count: int) -> list[Any]:
    return [items[number] for number in np.linspace(0, len(items) - 1, min(count, len(items))).round().astype(int)]


def _curve(steps: list[dict[str, Any]], series: dict[str, str]) -> str:
    figure = Figure(figsize=(4, 2.6))
    figure.subplots_adjust(left=0.17, right=0.97, top=0.92, bottom=0.18)
    axes = figure.subplots()
    series = {key: label for key, label in series.items() if key in steps[0]}
    if not {"ce", "kd"} <= series.keys():  # A lone term is the loss.
        series = {key: label for key, label in series.items() if key not in ("ce", "kd")}
    for key, label in series.items():
        points = np.array([(step["step"], step[key]) for step in steps], dtype=float)
        means = np.array([run.mean(axis=0) for run in np.array_split(points, min(len(points), _POINTS))])
        axes.plot(*means.T, label=label, linewidth=1.3, marker="." if len(steps) < 20 else "")
    axes.set_xlabel("step")
    axes.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    axes.ticklabel_format(axis="y", scilimits=(-3, 4))
    axes.spines[["top", "right"]].set_visible(False)
    if len(series) > 1:
        axes.legend(frameon=False)
    output = io.BytesIO()
    figure.savefig(output, format="svg")
    return _address("image/svg+xml", output.getvalue())


def _thumbnail(picture: Picture) -> str:
    image, output = picture.decode(), io.BytesIO()
    image.thumbnail(_THUMBNAIL)
    image.save(output, "JPEG", quality=85)
    return _address("image/jpeg", output.getvalue())


def _excerpt(clip: Clip) -> str:
    wave = Clip(clip.data, min(clip.window or _EXCERPT_SECONDS, _EXCERPT_SECONDS), clip.is_mono).decode(_EXCERPT_RATE)
    return _address("audio/mpeg", encode_sound(wave.clip(-1, 1), _EXCERPT_RATE, "MP3", None))


def _address(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"
