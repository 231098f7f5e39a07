"""A real S3 server, and a proxy that makes it slow or faulty. Both listen on loopback by default."""

import os
import random
import socket
import struct
import subprocess
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any, Self

import boto3

CLIENT_ENVIRONMENT = {
    "AWS_ACCESS_KEY_ID": "testkey",
    "AWS_SECRET_ACCESS_KEY": "testsecret",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
}
FAULTS = ("server error", "throttling", "reset", "lost reply", "cut reply")


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def use_bucket(address: str, name: str) -> None:
    """Create it, and point this process and its children at that server alone."""
    for variable in [variable for variable in os.environ if variable.startswith("AWS_")]:
        del os.environ[variable]
    os.environ.update(CLIENT_ENVIRONMENT, AWS_ENDPOINT_URL=address)
    boto3.client("s3").create_bucket(Bucket=name)


class Minio:
    def __init__(self, program: str, folder: Path, host: str = "127.0.0.1") -> None:
        self._host, self.port = host, free_port()
        self.address = f"http://{host}:{self.port}"
        self._command = [program, "server", str(folder / "data"), "--address", f"{host}:{self.port}"]
        self._command += ["--certs-dir", str(folder / "certs"), "--quiet"]

    def start(self) -> None:
        options = {"ROOT_USER": "testkey", "ROOT_PASSWORD": "testsecret", "UPDATE": "off", "BROWSER": "off"}
        environment = {f"MINIO_{name}": value for name, value in (options | {"CALLHOME_ENABLE": "off"}).items()}
        self._process = subprocess.Popen(self._command, env=os.environ | environment)
        for _ in range(300):
            with suppress(OSError, HTTPException), closing(HTTPConnection(self._host, self.port)) as connection:
                connection.request("GET", "/minio/health/cluster")
                if connection.getresponse().status == 200:
                    return
            time.sleep(0.1)
        raise TimeoutError("MinIO did not start.")

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()


class Proxy(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, target_port: int) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.address, self.target_port = f"http://127.0.0.1:{self.server_port}", target_port
        self.fault_rate = 0.0
        self.bytes_per_second: float | None = None
        """For all uploads together."""
        self.on_request: Callable[[str, str], str | None] = lambda method, path: None
        """Is called before a request is passed on, and may name the fault that it gets."""
        self.faults, self.fetched = Counter[str](), Counter[str]()
        """Fetched bytes are counted by path."""
        self.in_flight: dict[int, tuple[str, str]] = {}
        self.random, self._line = random.Random(0), threading.Lock()

    def pick_fault(self, method: str, path: str) -> str | None:
        fault = self.on_request(method, path)
        if not fault and self.random.random() < self.fault_rate:
            fault = self.random.choice(FAULTS)
        self.faults.update([fault] if fault else [])
        return fault

    def throttle(self, size: int) -> None:
        if self.bytes_per_second and size:
            with self._line:
                time.sleep(size / self.bytes_per_second)

    def handle_error(self, *_: Any) -> None:
        """Clients are killed, and so is the server behind."""

    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Proxy

    def _serve(self) -> None:
        self.server.in_flight[id(self)] = (self.command, self.path)
        try:
            self._answer()
        finally:
            del self.server.in_flight[id(self)]

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _serve

    def _answer(self) -> None:
        body = self.rfile.read(size := int(self.headers.get("Content-Length", 0)))
        fault = self.server.pick_fault(self.command, self.path)
        self.server.throttle(len(body))
        if fault == "reset" or len(body) < size:
            return self._reset()
        if fault in ("server error", "throttling"):
            status, code = (500, "InternalError") if fault == "server error" else (503, "SlowDown")
            reply = f"<Error><Code>{code}</Code></Error>".encode()
            return self._reply(status, [("Content-Length", str(len(reply)))], reply)
        with closing(HTTPConnection("127.0.0.1", self.server.target_port)) as connection:
            headers = {name: value for name, value in self.headers.items() if name.lower() != "expect"}
            connection.request(self.command, self.path, body, headers)
            response = connection.getresponse()
            reply = response.read()
        if fault == "lost reply":
            return self._reset()
        self.server.fetched[self.path] += len(reply)
        kept = [(name, value) for name, value in response.getheaders() if name.lower() != "transfer-encoding"]
        kept += [] if response.getheader("Content-Length") else [("Content-Length", str(len(reply)))]
        self._reply(response.status, kept, reply[: len(reply) // 2] if fault == "cut reply" else reply)
        self.close_connection |= fault == "cut reply"

    def _reply(self, status: int, headers: list[tuple[str, str]], body: bytes) -> None:
        self.send_response_only(status)
        for header in headers:
            self.send_header(*header)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def _reset(self) -> None:
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.close_connection = True
