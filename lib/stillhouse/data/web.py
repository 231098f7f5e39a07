"""Web addresses in rows. Each is fetched once, from listed hosts only, and is read from the store from then on."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from urllib.parse import urljoin

import urllib3
from urllib3.exceptions import HTTPError, LocationParseError
from urllib3.util import Url, parse_url

from stillhouse.background import READERS
from stillhouse.data import encoded
from stillhouse.digests import digest
from stillhouse.errors import RowError
from stillhouse.store import Entry, StorePath, read_document, write_document
from stillhouse.store.read_only import ReadOnlyPath

SECONDS = 120
"""For one file, redirects included."""
_REDIRECTS = 5
_RETRY = urllib3.Retry(
    2,
    backoff_factor=0.5,
    status_forcelist=(429, 502, 503, 504),
    raise_on_status=False,
    respect_retry_after_header=False,
)


@dataclass(frozen=True)
class Web:
    hosts: tuple[str, ...]
    copies: StorePath


@dataclass(frozen=True)
class WebPath(ReadOnlyPath):
    address: str = field(repr=False)
    web: Web

    def __str__(self) -> str:
        """Without the query, which may hold a signature."""
        url = parse_url(self.address)
        return f"{url.scheme}://{url.netloc}{url.path or ''}"

    def __truediv__(self, relative: str) -> "WebPath":
        return web_path(urljoin(self.address, relative), self.web)

    def stat(self) -> Entry | None:
        return self._copy.stat() or self.fetched().stat()

    def list(self) -> Iterator[Entry]:
        return iter(())

    def fetched(self) -> StorePath:
        """A failure is kept too. If links came and went, so would rows, and no run could be continued."""
        if self._copy.exists():
            return self._copy
        failure = self.web.copies / f"failed/{digest(self.address, self.web.hosts)}.json"
        if not (known := read_document(failure)):
            try:
                self._copy.create(self._download())
                return self._copy
            except HTTPError as error:  # Its text would quote the whole address.
                cause = type(getattr(error, "reason", None) or error).__name__
                known = {"reason": f"{self} cannot be fetched ({cause})."}
            except RowError as error:
                known = {"reason": str(error)}
            write_document(failure, known)
        raise RowError(f"{known['reason']} To try again, delete {failure.parent}.")

    @property
    def _copy(self) -> StorePath:
        return self.web.copies / digest(self.address)

    def _download(self) -> bytes:
        place, deadline = self, time.monotonic() + SECONDS
        for _ in range(_REDIRECTS + 1):
            with _pool().request("GET", place.address, redirect=False, preload_content=False) as response:
                if not (location := response.get_redirect_location()):
                    return self._body(response, deadline)
            try:
                place /= location
            except (RowError, ValueError) as error:
                raise RowError(f"{self} redirects elsewhere. {error}") from None
        raise RowError(f"{self} redirects more than {_REDIRECTS} times.")

    def _body(self, response: urllib3.BaseHTTPResponse, deadline: float) -> bytes:
        if response.status != 200:
            raise RowError(f"{self} cannot be fetched: the server answers {response.status}.")
        encoded.refuse_large(response.length_remaining or 0, self)
        body = bytearray()
        while chunk := response.read1(1 << 20):
            body += chunk
            encoded.refuse_large(len(body), self)
            if time.monotonic() > deadline:
                raise RowError(f"{self} takes more than {SECONDS} seconds to fetch. Download it, and name its path.")
        return bytes(body)


def web_path(address: str, web: Web | None) -> WebPath:
    """Checks the address with the parser that the request uses, and fetches nothing."""
    try:
        url = parse_url(address)
    except LocationParseError:
        url = Url()
    if url.scheme not in ("http", "https") or not url.host or url.auth:
        raise RowError("A web address is http:// or https://, a host and a path, and holds no password.")
    if not web or not any(_is_match(url, host.lower()) for host in web.hosts):
        raise RowError(f"The host {url.netloc} is not in data.web_hosts. List it there, or download the file.")
    return WebPath(address, web)


def _is_match(url: Url, listed: str) -> bool:
    is_usual_port = url.port in (None, 80, 443)
    names = [str(url.netloc), *[str(url.host)] * is_usual_port]
    return any(name == listed or (listed.startswith("*.") and name.endswith(listed[1:])) for name in names)


@cache
def _pool() -> urllib3.PoolManager:
    return urllib3.PoolManager(maxsize=READERS, retries=_RETRY, timeout=20, headers={"User-Agent": "stillhouse"})
