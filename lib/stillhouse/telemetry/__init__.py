"""What a job tells the person watching it."""

from stillhouse.telemetry.console import log, printable, progress, warn

__all__ = ["log", "printable", "progress", "warn"]
