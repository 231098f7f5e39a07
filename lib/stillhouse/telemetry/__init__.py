"""What a job tells the person watching it."""

from stillhouse.telemetry.console import log, printable, progress, set_rank, show_error, warn

__all__ = ["log", "printable", "progress", "set_rank", "show_error", "warn"]
