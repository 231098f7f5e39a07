"""What a command answers, on standard output. Progress and messages go to standard error."""

from rich.console import Console

from stillhouse.telemetry import printable

console = Console(markup=False, highlight=False, emoji=False)


def say(text: str) -> None:
    console.print(printable(text), soft_wrap=True)
