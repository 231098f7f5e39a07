"""Real jobs on a faulty store, killed at random moments and spread anew each time, against an undisturbed run."""

import itertools
import json
import os
import random
import re
import signal
import threading
import time
from collections import Counter
from contextlib import suppress

import psutil
import pytest
import torch
from safetensors.torch import load

from stillhouse.store import locate, s3_client
from tests.chaos.attempt import Attempt
from tests.support.reference import Reference
from tests.support.rows import plain_rows

pytestmark = pytest.mark.chaos

KILLS, SEED = int(os.environ.get("CHAOS_KILLS", 8)), int(os.environ.get("CHAOS_SEED", 0))
WORLDS = [(1, 1), (1, 2), (1, 3), (2, 1), (2, 2)]
REQUESTS = {"upload": r"\.(parquet|safetensors)$", "commit": r"commit\.json$"}
MOMENTS = {"collect": ["any", "upload"], "train": ["any", "commit", "upload", "any", "any", "start"]}
WORKING = {"collect": "Collecting ", "train": "Training "}
IN_A_STEP = r"gradients\.py.* in compute|teacher\.py.* in _collect"


class Chaos:
    def __init__(self, project, proxy, minio, settings):
        self.project, self.proxy, self.minio, self.settings = project, proxy, minio, settings
        self.random, self.tally, self.attempts = random.Random(SEED), Counter(), itertools.count()
        self.moments = {job: itertools.cycle(moments) for job, moments in MOMENTS.items()}
        self.saved = 0

    def launch(self, job):
        nodes, each = self.random.choice(WORLDS)
        kind = self.random.choice(["replicated", "sharded", "hybrid"])
        arguments = self.project.arguments(job, *self.settings, f"train.parallelism={kind}")
        self.tally[f"launches on {nodes} x {each} ranks"] += 1
        return Attempt(arguments, nodes, each, self.project.folder / f"attempt-{next(self.attempts)}")

    def disturb(self, job):
        """One attempt and one signal. The job must not finish first."""
        moment, number = next(self.moments[job]), self.random.choice([signal.SIGKILL, signal.SIGTERM])
        delay, skipped, victim = self.random.uniform(0.2, 2), self.random.randrange(3), self.random.random()
        attempt, held, released = self.launch(job), threading.Event(), threading.Event()

        def hold(method, path):
            if method == "PUT" and re.search(REQUESTS[moment], path) and next(requests) == skipped:
                held.set()
                released.wait(10)

        if moment in REQUESTS:
            requests, self.proxy.on_request = itertools.count(), hold
            assert attempt.wait_until(held.is_set), attempt.output
        else:
            awaited = WORKING[job] + "|node runs" * (moment == "start")
            assert attempt.wait_until(lambda: re.search(awaited, attempt.output)), attempt.output
            due, before = time.monotonic() + (delay if moment == "any" else delay / 10), self.shards()
            attempt.wait_until(lambda: time.monotonic() > due or self.shards() > before + 6)  # On a fast machine.
        processes, in_flight = attempt.processes(), [*self.proxy.in_flight.values()]
        for process in processes:
            process.send_signal(signal.SIGUSR1)
        time.sleep(0.005)
        with suppress(psutil.NoSuchProcess):
            processes[int(victim * len(processes))].send_signal(number)
        released.set()
        self.proxy.on_request = lambda *_: None

        codes = attempt.end(60)
        assert all(code >= 128 or code == -number for code in codes), (codes, attempt.output)
        assert "Traceback" not in attempt.output, attempt.output
        self.tally.update(
            [f"{number.name} in {job}", *["inside a step"] * bool(re.search(IN_A_STEP, attempt.stacks()))]
        )
        for name, pattern in REQUESTS.items():
            self.tally[f"inside {name}"] += any(m == "PUT" and re.search(pattern, path) for m, path in in_flight)
        self.follow(attempt.output)

    def shards(self):
        return sum(path.endswith(".parquet") for path in list(self.proxy.fetched))

    def follow(self, output):
        """No attempt goes back before a step that an earlier one said it had saved."""
        assert "damaged" not in output, output
        if resumed := re.search(r"Continuing after step (\d+)", output):
            assert int(resumed[1]) >= self.saved, output
        if saved := re.search(r"Stopped and saved at step (\d+)", output):
            assert int(saved[1]) >= self.saved, output
            self.saved = int(saved[1])

    def finish(self, job):
        """To the end, through a restart of the server."""
        attempt = self.launch(job)
        assert attempt.wait_until(lambda: WORKING[job] in attempt.output), attempt.output
        self.minio.kill()
        time.sleep(2)
        self.minio.start()
        self.tally["restarts of the store"] += 1
        assert not any(attempt.end(600)), attempt.output
        self.follow(attempt.output)


def test_chaos(project, proxy, minio, bucket):
    kills = {"collect": KILLS // 3, "train": KILLS - KILLS // 3}
    steps = 60 * kills["train"]
    project.write("train.jsonl", plain_rows(700 * kills["collect"]))
    settings = ["model.lora=null", "model.freeze=[vision]", "cluster.peer_timeout_seconds=10", "data.eval=null"]
    settings += [f"train={{steps: {steps}, batch_size: 5, lr: 1.0e-4, eps: 1.0e-4, checkpoint_steps: 7}}"]
    project.ranks(1, "run", *settings, OMP_NUM_THREADS=1, seconds=600)

    store = locate(f"{bucket}/store")
    chaos, proxy.fault_rate = Chaos(project, proxy, minio, [*settings, f"store={store}"]), 0.03
    proxy.random.seed(SEED)
    for job, count in kills.items():
        for _ in range(count):
            chaos.disturb(job)
        chaos.finish(job)
    proxy.fault_rate = 0

    traces = {entry.path.name: entry.path.read() for entry in (store / "traces").list()}
    assert traces == {file.name: file.read_bytes() for file in project.store.glob("traces/*/*")}
    lines = [json.loads(line) for line in (store / "runs/test/metrics.jsonl").read().splitlines()]
    assert [line["step"] for line in lines] == list(range(1, steps + 1))
    for ours, theirs in zip(lines, project.lines("metrics.jsonl"), strict=True):
        assert (ours["tokens"], ours["loss"]) == (theirs["tokens"], pytest.approx(theirs["loss"], rel=1e-4))
    weights, expected = load((store / "runs/test/model/model.safetensors").read()), project.weights()
    torch.testing.assert_close(weights, expected, rtol=0, atol=2e-5)
    start = Reference(project.model).model.state_dict()
    error, moved = (max(float((side[n] - expected[n]).abs().max()) for n in expected) for side in (weights, start))

    checkpoints = store / "runs/test/checkpoints"
    assert len({entry.path.parent for entry in checkpoints.list() if entry.path.name == "metrics.jsonl"}) == 2
    assert not s3_client.connect().client.list_multipart_uploads(Bucket=store.bucket).get("Uploads")
    print(f"\nSeed {SEED}: {KILLS} signals over {len(traces) - 1} shards and {steps} steps.")
    print(*(f"{count:5} {what}" for what, count in sorted((chaos.tally + proxy.faults).items())), sep="\n")
    print(f"Shards are identical. Weights differ by at most {error:.1e}; training moved them by up to {moved:.1e}.")
    assert all(chaos.tally[f"inside {what}"] for what in ("a step", "upload", "commit")), chaos.tally
