"""The Kubernetes API, as JSON in and out. It outlasts restarts of the API server, and rewords its refusals."""

import json
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from kubernetes import client, config
from urllib3.exceptions import HTTPError

from stillhouse.cluster import Object
from stillhouse.cluster.manifests import KINDS
from stillhouse.errors import InputError, InterruptionError, MissingError, gist
from stillhouse.telemetry import warn

_PATIENCE_SECONDS = 300
_STARTING_SECONDS = 30
"""An API server that has just come back refuses everyone until it has read the accounts and their roles."""
_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


class ConflictError(InputError):
    """The object exists, or is no longer the one that was read."""


class ForbiddenError(InputError):
    """The account, a quota or an admission policy does not allow it."""


class Kubernetes:
    def __init__(self, namespace: str | None) -> None:
        """Through kubectl's current context, or else the pod's service account."""
        settings, file = client.Configuration(), os.environ.get("KUBECONFIG") or "~/.kube/config"
        try:
            config.load_kube_config(file, client_configuration=settings, persist_config=False)
            self.namespace = namespace or config.list_kube_config_contexts(file)[1]["context"].get("namespace")
        except config.ConfigException:
            try:
                config.load_incluster_config(client_configuration=settings)
            except config.ConfigException:
                raise InputError("There is no cluster to talk to. Set KUBECONFIG, as for kubectl.") from None
            self.namespace = namespace or _OWN_NAMESPACE.read_text()
        self.namespace, settings.retries = self.namespace or "default", 0
        self._client, self._has_answered = client.ApiClient(settings), False
        self._starting_until = 0.0

    def create(self, body: Object, dry_run: bool = False) -> Object:
        """Strictly: by default the server drops a misspelt field without a word."""
        options = {"fieldValidation": "Strict"} | ({"dryRun": "All"} if dry_run else {})
        try:
            return json.loads(self._request("POST", self._path(body["kind"]), body, None, **options))
        except MissingError as error:
            if "namespaces" in str(error):
                raise InputError(f"The namespace {self.namespace} does not exist. Create it.") from None
            raise InputError(
                f"The cluster does not know {body['kind']}. Install its operator, or use --api job, which needs none."
            ) from None

    def get(self, kind: str, name: str) -> Object | None:
        with suppress(MissingError):
            return json.loads(self._request("GET", self._path(kind, name)))
        return None

    def delete(self, kind: str, name: str, uid: str | None = None) -> bool:
        """With its pods. False if it was not there."""
        options: Object = {"propagationPolicy": "Background"}
        with suppress(MissingError, ConflictError):
            self._request("DELETE", self._path(kind, name), options | ({"preconditions": {"uid": uid}} if uid else {}))
            return True
        return False

    def listed(self, kind: str, labels: dict[str, str]) -> list[Object]:
        selector = ",".join(f"{key}={value}" for key, value in labels.items())
        return json.loads(self._request("GET", self._path(kind), labelSelector=selector))["items"]

    def warnings(self) -> list[Object]:
        return json.loads(self._request("GET", self._path("Event"), fieldSelector="type=Warning"))["items"]

    def log(self, pod: str, container: str, **options: str) -> str:
        """Empty where the pod has not started or its node does not answer."""
        with suppress(InputError, InterruptionError):
            path = f"{self._path('Pod', pod)}/log"
            return self._request("GET", path, patience=0, container=container, timestamps="true", **options)
        return ""

    def _path(self, kind: str, name: str = "") -> str:
        version = KINDS.get(kind, "v1")
        root = f"/apis/{version}" if "/" in version else f"/api/{version}"
        return f"{root}/namespaces/{self.namespace}/{kind.lower()}s/{name}".rstrip("/")

    def _request(self, method: str, path: str, body: Any = None, patience: float | None = None, **query: str) -> str:
        patience = (_PATIENCE_SECONDS if self._has_answered else 5) if patience is None else patience
        deadline, warned = time.monotonic() + patience, False
        while True:
            status, text = self._once(method, path, body, query)
            if not status:
                self._starting_until = time.monotonic() + _STARTING_SECONDS
            is_starting = status in (401, 403) and time.monotonic() < min(self._starting_until, deadline)
            if 0 < status < 500 and status != 429 and not is_starting:
                break
            if time.monotonic() >= deadline:
                raise InterruptionError(f"The Kubernetes API is not answering ({text[:300]}). Run again to reattach.")
            if not warned and self._has_answered:
                warn("The Kubernetes API is not answering. The jobs go on, and so does the wait for them.")
            warned = True
            time.sleep(1)
        self._has_answered = True
        if status < 300:
            return text
        with suppress(ValueError, KeyError, TypeError):
            text = json.loads(text)["message"]
        raise {403: ForbiddenError, 404: MissingError, 409: ConflictError}.get(status, InputError)(
            f"Kubernetes refused: {text[:1500]}"
        )

    def _once(self, method: str, path: str, body: Any, query: dict[str, str]) -> tuple[int, str]:
        headers = {"Content-Type": "application/json", "Accept": "application/json, */*"}
        request = self._client.param_serialize(
            method, path, None, list(query.items()), headers, body, auth_settings=["BearerToken"]
        )
        try:
            response = self._client.call_api(*request, _request_timeout=(10, 30))
            return response.status, response.read().decode(errors="replace")
        except (HTTPError, client.ApiException) as error:
            return 0, gist(error)
