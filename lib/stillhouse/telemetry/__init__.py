"""What a job tells the person watching it."""

from stillhouse.telemetry.console import counted, log, logs_json, printable, progress, set_rank, show_error, warn

__all__ = ["counted", "log", "logs_json", "printable", "progress", "set_rank", "show_error", "warn"]
