"""Tables and progress for people, JSON for scripts. Results go to stdout, and all else to stderr."""

from __future__ import annotations

import base64
import contextlib
import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from omnictl.errors import Error, printable

if TYPE_CHECKING:
    from google.protobuf.message import Message

    from omnictl.client.results import Report


def say(text: str, *, end: str = "\n", style: str | None = None) -> None:
    if style and sys.stdout.isatty():
        from rich.console import Console

        Console().print(text, style=style, end=end, markup=False, highlight=False, soft_wrap=True)
    else:
        print(text, end=end, flush=True)


def print_json(document: object) -> None:
    """Prints a document on one line, so that a stream of documents can be read line by line."""
    say(json.dumps(document, default=lambda data: {"base64": base64.b64encode(data).decode()}))


def table(heads: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Lays rows out in columns. Cells are never cut or wrapped, so that a name can be copied and `grep` finds it."""
    lines = [list(heads), *([printable(str(cell)) or "-" for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def print_failure(error: Error, as_json: bool) -> None:
    print(f"omnictl: {error} [{error.reason}]", file=sys.stderr)
    if as_json:
        print_json({"error": failure(error)})


def failure(error: Error) -> dict[str, str]:
    return {"reason": error.reason.name, "message": error.message}


def fields(message: Message) -> dict[str, Any]:
    """A message as a dict. Unlike in protobuf's own JSON, every field is there and a 64-bit integer is a number."""

    def plain(field: Any, value: Any) -> Any:
        if field.enum_type:
            known = field.enum_type.values_by_number.get(value)
            return known.name if known else value
        return fields(value) if field.message_type else value

    document: dict[str, Any] = {}
    for field in message.DESCRIPTOR.fields:
        if field.type == field.TYPE_BYTES:  # These fields are opaque to a user.
            continue
        value = getattr(message, field.name)
        if field.has_presence and not message.HasField(field.name):
            document[field.name] = None
        elif hasattr(value, "append"):
            document[field.name] = [plain(field, item) for item in value]
        else:
            document[field.name] = plain(field, value)
    return document


def summary(report: Report) -> str:
    """One line about an update."""
    way = f" by {report.transport}" if report.transport else ""
    return (
        f"version {report.version}: {counted(report.tensors, 'tensor')}, {size(report.bytes)}{way} "
        f"in {duration(report.seconds)}, paused for {duration(report.pause_seconds)}"
    )


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def size(count: int) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count} B"


def duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.0f} ms"


@contextlib.contextmanager
def progress(doing: str) -> Iterator[Callable[[int, int | None], None]]:
    """Shows a bar on a terminal until the block ends.

    It yields a function that takes the bytes done and the bytes in all. The bar pulses until that is called.
    """
    if not sys.stderr.isatty():
        yield lambda done, total: None
        return
    import rich.console
    import rich.progress

    columns = "{task.description}", rich.progress.BarColumn(), "{task.fields[count]}", rich.progress.TimeElapsedColumn()
    with rich.progress.Progress(*columns, console=rich.console.Console(stderr=True), transient=True) as bar:
        task = bar.add_task(doing, total=None, count="")

        def advance(done: int, total: int | None) -> None:
            count = f"{size(done)} of {size(total)}" if total else size(done)
            bar.update(task, completed=done, total=total or None, count=count)

        yield advance
