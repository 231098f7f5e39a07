"""Requests to S3: boto3's usual endpoint and credentials, patience with outages, and errors in our words."""

import os
import random
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from itertools import count
from typing import Any

import boto3
from boto3.exceptions import Boto3Error
from botocore import exceptions
from botocore.config import Config

from stillhouse.errors import InputError, InterruptionError, MissingError
from stillhouse.telemetry import metrics, warn

CREDENTIALS = "Check AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_ENDPOINT_URL, or the AWS profile."
_PATIENCE = "STILLHOUSE_STORE_PATIENCE"
_TRANSIENT = (
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
    Boto3Error,
)
_TRANSIENT_CODES = ("RequestTimeout", "IncompleteBody", "ConditionalRequestConflict", "NoSuchUpload")
_creating = threading.Lock()


class ConditionError(InputError):
    """A conditional write found the object otherwise than expected."""


class OutageError(InterruptionError):
    """The server failed or could not be reached."""


@dataclass
class Connection:
    client: Any
    patience: float
    """Seconds for which a failing request is repeated."""
    has_answered: bool = False
    """Until it has, a wrong address is likelier than an outage, and nobody wants to wait for that."""

    def note(self, response_dict: dict[str, Any] | None, **_: Any) -> None:
        """Of each try, boto3's own included. A reply counts from its headers on, since its body may be cut."""
        if not response_dict or response_dict["status_code"] >= 500 or response_dict["status_code"] == 429:
            metrics.add("store_errors")
        else:
            self.has_answered = True


@cache
def connect() -> Connection:
    config = Config(
        retries={"mode": "standard", "total_max_attempts": 5},
        connect_timeout=10,
        max_pool_connections=32,
        # Some compatible servers store checksum trailers as part of the object.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
    )
    if not (patience := os.environ.get(_PATIENCE, "300")).isdecimal():
        raise InputError(f"{_PATIENCE} must be a whole number of seconds.")
    with _creating:
        try:
            client = boto3.Session().client("s3", config=config)
        except ValueError as error:
            raise InputError("AWS_ENDPOINT_URL must be an address such as https://host:9000.") from error
    connection = Connection(client, int(patience))
    client.meta.events.register("response-received.s3", connection.note)
    return connection


def request[T](about: object, action: Callable[[Any], T]) -> T:
    """Boto3 repeats single requests for a few seconds. This repeats all of `action`, reading the reply included."""
    deadline = None
    for failures in count():
        try:
            with _explained(about):
                connection = connect()
                return action(connection.client)
        except OutageError as error:
            deadline = deadline or time.monotonic() + connection.patience
            if time.monotonic() >= deadline or not connection.has_answered:
                advice = "Run again" if connection.has_answered else "Check AWS_ENDPOINT_URL, then run again"
                raise InterruptionError(f"{error} {advice}.") from None
            if failures == 1:
                warn(f"{error} Trying for up to {connection.patience:g} seconds.", on_any_rank=True)
            time.sleep(random.uniform(0, min(5, 0.2 * (1 + failures))))
    raise AssertionError


@contextmanager
def _explained(about: object) -> Iterator[None]:
    """The server's own text is dropped: it may quote a key."""
    try:
        yield
    except exceptions.ClientError as error:
        code = error.response["Error"].get("Code")
        status = error.response["ResponseMetadata"]["HTTPStatusCode"]
        if status in (408, 429) or (status >= 500 and status != 501) or code in _TRANSIENT_CODES:
            raise OutageError(f"The server of {about} is failing ({code}).") from None
        if code == "NoSuchBucket":
            raise InputError(f"The bucket of {about} does not exist. Create it, or fix its name.") from None
        if status == 404:
            raise MissingError(f"{about} does not exist.") from None
        if status == 412 and error.operation_name == "PutObject":
            raise ConditionError(f"{about} has changed.") from None
        if status == 501:
            raise InputError(f"The server of {about} lacks a form of {error.operation_name}. Upgrade it.") from None
        raise InputError(f"Access to {about} was refused ({code}). {CREDENTIALS}") from None
    except _TRANSIENT as error:
        raise OutageError(f"Cannot reach {about} ({type(error).__name__}).") from None
    except exceptions.BotoCoreError as error:
        raise InputError(f"Cannot use {about} ({type(error).__name__}). {CREDENTIALS}") from None
