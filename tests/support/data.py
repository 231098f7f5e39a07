"""Data files, and reading them without a model."""

import csv
import io
import json
import os
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pyarrow as pa
import pyarrow.parquet as pq

from stillhouse.data.dataset import Dataset
from stillhouse.data.facts import Size
from stillhouse.data.files import Reading
from stillhouse.data.index import Inspector, Shelf
from stillhouse.data.sample import Audio, Text
from stillhouse.data.web import Web
from stillhouse.recipe.data import Source
from stillhouse.store import locate


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def parquet(rows, **options):
    output = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows), output, **options)
    return output.getvalue()


def delimited(rows, **options):
    output = io.StringIO()
    writer = csv.DictWriter(output, list(rows[0]), **options)
    writer.writeheader()
    writer.writerows(rows)
    return output.getvalue().encode()


def scan(path, inspected=None, hosts=(), **source):
    return scan_sources([Source(path=str(path), **source)], inspected, hosts)


def scan_sources(sources, inspected=None, hosts=(), key="data.train"):
    """A token for each character, and ten for each picture."""

    def inspect(sample):
        if inspected is not None:
            inspected.append(sample)
        tokens = sum(len(turn.text) for turn in sample.turns) + 10 * len(sample.pictures)
        return Size(tokens, len(sample.turns[-1].text), {picture.digest: 10 for picture in sample.pictures})

    shelf = locate(os.environ["STILLHOUSE_CACHE"])
    return Dataset.scan(
        key, sources, Reading(True, Web(tuple(hosts), shelf / "web")), Inspector("any", inspect), Shelf(shelf)
    )


def samples(data):
    return [sample for _, block in data.read() for sample in block]


def reasons(data):
    return [failure.reason for _, failure in data.failures]


def _item(part):
    return part.clip if isinstance(part, Audio) else part.picture


def spelt(sample, name=lambda picture: picture.path.name):
    """Each turn as a line, with its pictures in brackets."""
    return [
        f"{turn.role}: {''.join(p.text if isinstance(p, Text) else f'[{name(_item(p))}]' for p in turn.parts)}"
        for turn in sample.turns
    ]


@contextmanager
def serving(answer):
    """A server on loopback. `answer(path)` gives a status, headers and a body. It has `address` and `requests`."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.requests.append((self.command, self.path))
            status, headers, body = answer(self.path)
            self.send_response(status)
            for name, value in ({"Content-Length": len(body)} | headers).items():
                if value is not None:
                    self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.host = [], f"127.0.0.1:{server.server_port}"
        server.address = f"http://{server.host}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
