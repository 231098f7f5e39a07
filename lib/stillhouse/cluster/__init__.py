"""A recipe as Kubernetes objects, and running those in order."""

from typing import Any, Literal

Api = Literal["pytorchjob", "trainjob", "job"]
Object = dict[str, Any]
"""A Kubernetes object or a part of one, as JSON."""
