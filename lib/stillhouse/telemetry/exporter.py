"""One /metrics endpoint for a node, and a way for its final values to reach Prometheus. It never stops a job."""

import os
import signal
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from stillhouse.errors import StillhouseError, gist
from stillhouse.telemetry import metrics
from stillhouse.telemetry.console import warn

LISTEN, PUSHGATEWAY, FINAL_WAIT = "STILLHOUSE_METRICS", "STILLHOUSE_PUSHGATEWAY", "STILLHOUSE_METRICS_WAIT"
_RANKS_FOLDER = "PROMETHEUS_MULTIPROC_DIR"


@contextmanager
def exporting(run: str, stage: str, for_ranks: bool) -> Iterator[None]:
    """Around a job in this process, or around the launcher of a node's ranks, which outlives them."""
    listen, gateway = os.environ.get(LISTEN), os.environ.get(PUSHGATEWAY)
    if (listen or gateway) and not for_ranks:
        metrics.start(gauges=os.environ.get("RANK", "0") == "0")
    has_launcher = "LOCAL_RANK" in os.environ and _RANKS_FOLDER in os.environ
    if not (listen or gateway) or has_launcher or os.environ.get("LOCAL_RANK", "0") != "0":
        yield
        return
    with ExitStack() as stack:
        if for_ranks:
            os.environ[_RANKS_FOLDER] = stack.enter_context(tempfile.TemporaryDirectory())
        exporter, code = _Exporter({"run": run, "stage": stage}, os.environ.get(_RANKS_FOLDER)), 1
        serving = bool(listen) and exporter.serve(listen or "")
        try:
            yield
            code = 0
        except StillhouseError as error:
            code = error.exit_code
            raise
        except SystemExit as error:
            code = int(error.code or 0)
            raise
        finally:
            exporter.finish(code, gateway, serving)


class _Exporter:
    def __init__(self, labels: dict[str, str], ranks_folder: str | None) -> None:
        from prometheus_client import REGISTRY, CollectorRegistry, multiprocess

        self._labels = labels
        self._source = multiprocess.MultiProcessCollector(None, ranks_folder) if ranks_folder else REGISTRY
        self._exit_code: int | None = None
        self._scraped_at_the_end = threading.Event()
        self._registry = CollectorRegistry()
        self._registry.register(self)

    def collect(self) -> Iterator[Any]:
        from prometheus_client.core import GaugeMetricFamily

        code = self._exit_code
        families = [family for family in self._source.collect() if family.name.startswith("stillhouse_")]
        families.append(GaugeMetricFamily("stillhouse_running", "1 until the job has ended.", code is None))
        if code is not None:
            families.append(GaugeMetricFamily("stillhouse_exit_code", "Once the job has ended.", code))
        for family in families:
            samples = [sample for sample in family.samples if not sample.name.endswith("_created")]
            family.samples = [sample._replace(labels=sample.labels | self._labels) for sample in samples]
            yield family
        if code is not None:
            self._scraped_at_the_end.set()

    def serve(self, address: str) -> bool:
        from prometheus_client import start_http_server

        host, _, port = address.rpartition(":")
        try:
            start_http_server(int(port), host.strip("[]") or "127.0.0.1", self._registry)
        except (OSError, ValueError, OverflowError) as error:
            warn(f"Cannot serve metrics as {LISTEN} asks ({gist(error)}). Going on without them.")
            return False
        return True

    def finish(self, code: int, gateway: str | None, serving: bool) -> None:
        """An interrupted job does not wait: its restart is more urgent, and brings new values."""
        self._exit_code = code
        if gateway:
            self._push(gateway)
        elif serving and code < 128:
            seconds = os.environ.get(FINAL_WAIT, "")
            signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Controllers end the other pods once one has failed.
            if self._scraped_at_the_end.wait(int(seconds) if seconds.isdecimal() else 30):
                time.sleep(0.2)  # For the reply to leave.

    def _push(self, gateway: str) -> None:
        from prometheus_client import push_to_gateway

        # Pushes with equal keys would replace each other.
        key = self._labels | {"node": os.environ.get("PET_NODE_RANK", "0")}
        try:
            push_to_gateway(gateway, "stillhouse", self._registry, key, timeout=10)
        except Exception as error:
            warn(f"Cannot send the final metrics to the Pushgateway ({type(error).__name__}).")
