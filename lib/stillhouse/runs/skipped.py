"""The list of rows that cannot be used, and the budget for them."""

import json

from stillhouse.data.dataset import Dataset
from stillhouse.errors import InputError
from stillhouse.store import StorePath
from stillhouse.store.documents import FORMAT_VERSION
from stillhouse.telemetry import metrics, warn

_SHOWN = 10


def is_over_budget(data: Dataset, budget: float) -> bool:
    failed = len(data.failures)
    return failed > budget * (len(data) + failed) + 1e-9


def account_for_skipped(data: Dataset, budget: float, listing: StorePath, writes: bool) -> None:
    """List every failed row in `listing`, if this rank `writes`. Warn within the budget, and fail past it."""
    failures = data.failures
    metrics.put("skipped_rows", len(failures), data=data.key.removeprefix("data."))
    if not failures:
        return listing.delete() if writes else None
    entries = (
        {"file": str(file), "row": f.row, "id": f.id, "reason": f.reason, "format_version": FORMAT_VERSION}
        for file, f in failures
    )
    if writes:
        listing.write("".join(json.dumps(entry) + "\n" for entry in entries).encode())

    count = f"{len(failures):,} of {len(data) + len(failures):,} rows in {data.key} cannot be used"
    first_with_reason = {failure.reason: (file, failure) for file, failure in reversed(failures)}
    shown = failures if len(failures) <= _SHOWN else list(first_with_reason.values())[::-1][:_SHOWN]
    lines = "".join(f"\n  {file}, row {failure.row}: {failure.reason}" for file, failure in shown)
    if is_over_budget(data, budget):
        raise InputError(
            f"{count}, and data.failure_budget allows {100 * budget:g}%:{lines}\n"
            f"Fix them, or raise the budget to go on without them. All are listed in {listing}."
        )
    warn(f"{count} and are left out:{lines}\nAll are listed in {listing}.")
