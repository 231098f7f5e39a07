"""Names and labels that Kubernetes and the operators accept, whatever the run is called."""

import re

from stillhouse.digests import digest

# JobSet's pod names leave 46 characters for a job of up to a thousand nodes, and "-evaluate" takes 9.
_LONGEST = 37

APP, INSTANCE, COMPONENT = (f"app.kubernetes.io/{key}" for key in ("name", "instance", "component"))
STORE, SPEC = "stillhouse/store", "stillhouse/spec"
"""Annotations: whose object this is, and a digest of what it was made from."""


def base_name(run: str) -> str:
    """A name that has to change gets a digest of the original, so that two runs never share one."""
    if re.fullmatch(r"[a-z]([a-z0-9-]*[a-z0-9])?", run) and len(run) <= _LONGEST:
        return run
    plain = re.sub(r"[^a-z0-9]+", "-", run.lower())
    plain = plain if plain[0].isalpha() else f"run-{plain}"
    return f"{plain[: _LONGEST - 9].rstrip('-')}-{digest(run)[:8]}"


def object_name(run: str, job: str) -> str:
    """Every object of one job has it."""
    return f"{base_name(run)}-{job}"


def labels(run: str, job: str) -> dict[str, str]:
    return {APP: "stillhouse", INSTANCE: base_name(run), COMPONENT: job}
