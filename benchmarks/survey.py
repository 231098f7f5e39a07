"""Inputs that nothing was tuned to, small and large, in order of their gap: python -m benchmarks.survey."""

import argparse
import os
import random
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import pyarrow.parquet as pq
import torch

from benchmarks.bench import Bench, read_lines
from benchmarks.compare import MODEL
from benchmarks.workloads import Rows
from stillhouse.models.hardware import native_precision, peak_flops, pick_device


class Data:
    def __init__(self, folder: Path) -> None:
        self.plots = pq.read_table(folder / "plotqa/train.parquet", columns=["image", "question", "answer"]).to_pylist()
        photos = pq.read_table(folder / "coco/train.parquet").to_pylist()
        self._captions = [caption for photo in photos for caption in photo["captions"]]
        self.photos = [{"image": row["image"], "question": "Describe it.", "answer": row["caption"]} for row in photos]

    def prose(self, sentences: int, seed: int) -> str:
        return " ".join(" ".join(random.Random(seed).choices(self._captions, k=sentences)).split())

    def long_answers(self) -> Rows:
        return [row | {"answer": self.prose(50, seed)} for seed, row in enumerate(self.photos)]

    def albums(self) -> Rows:
        pictures = [row["image"] for row in self.plots]
        albums = (pictures[start : start + 6] for start in range(0, len(pictures) - 5, 6))
        return [{"images": album, "question": "What do they show?", "answer": self.prose(1, 0)} for album in albums]

    def text(self) -> Rows:
        """Of very unequal length."""
        return [{"question": self.prose(3, -seed), "answer": self.prose(2 ** (seed % 7), seed)} for seed in range(99)]


@dataclass(frozen=True)
class Case:
    rows: Callable[[Data], Rows]
    large: int
    ours: tuple[str, ...] = ()
    peer: tuple[str, ...] = ()
    batch: int = 8


CASES = {
    "plotqa": Case(lambda data: data.plots, 32),
    "coco": Case(lambda data: data.photos, 32),
    "splitting": Case(lambda data: data.photos, 4, ("model.processor.do_image_splitting=true",), ("--splitting",), 2),
    "long_answers": Case(Data.long_answers, 16),
    "six_pictures": Case(Data.albums, 6, batch=2),
    "text_only": Case(Data.text, 48),
    "full": Case(lambda data: data.plots, 32, ("model.lora=",), ("--full",)),
    "encoder": Case(lambda data: data.photos, 16, ("model.freeze=[projector]",), ("--encoder",)),
}


def timed(scratch: Path, data: Data, name: str, peak: float, with_peer: bool) -> tuple[float, str]:
    """Our time over the peer's, or else over that of the arithmetic at its `peak`, and the table's line."""
    case = CASES[name]
    bench, rows = Bench(scratch, MODEL, case.batch), case.rows(data)[: case.large]
    settings, store = [*case.ours, f"cluster.peak_tflops={peak / 1e12}"], bench.folder()
    small = bench.ours("train", bench.file(rows[:2]), *settings, store=bench.folder())
    large = bench.ours("train", bench.file(rows), *settings, store=store)
    floor = sum(line["mfu"] * line["seconds"] for line in read_lines(store / "runs/bench/metrics.jsonl"))
    cells = [name, f"{small.seconds:.1f} s", len(rows), large, f"{floor:.1f} s", f"{large.seconds / floor:.1f}x"]
    other = floor
    if with_peer:
        peer, output = bench.peer(rows, *case.peer)
        other = peer.seconds
        cells += [peer, f"{peer.seconds / large.seconds:.2f}x", bench.agreement(output, store)]
    return large.seconds / other, f"| {' | '.join(map(str, cells))} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--data", type=Path, default=Path(os.environ.get("STILLHOUSE_SHARED", "../shared"), "data"))
    parser.add_argument("--no-peer", action="store_true")
    options = parser.parse_args()
    data, lines, device = Data(options.data), [], pick_device()
    # The first second or so is slower, while the threads find their cores.
    peak = max(peak_flops(device, getattr(torch, native_precision(device))) for _ in range(100))
    for name in options.cases:
        with tempfile.TemporaryDirectory() as scratch:
            lines.append(timed(Path(scratch), data, name, peak, not options.no_peer))
        print(lines[-1][1], flush=True)
    print("\n| Case | 2 rows | Rows | Stillhouse | Floor | Gap | TRL | Ratio | TRL and ours |\n" + "|---" * 9 + "|")
    print("\n".join(line for _, line in sorted(lines, reverse=True)))


if __name__ == "__main__":
    main()
