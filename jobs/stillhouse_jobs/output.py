"""What a command answers, on standard output. Progress and messages go to standard error."""

from rich.console import Console, RenderableType

from stillhouse.telemetry import log, logs_json, printable

console = Console(markup=False, highlight=False, emoji=False)


def say(text: str) -> None:
    if logs_json():
        log(text)
    else:
        console.print(printable(text), soft_wrap=True)


def show(table: RenderableType) -> None:
    if logs_json():
        with console.capture() as captured:
            console.print(table)
        log(captured.get().rstrip())
    else:
        console.print(table)
