"""Lists what omnictl promises: its Python names and arguments, and its commands and flags.

Run `python -m tests.manual.surface` to write the list to surface.txt.
"""

import argparse
import dataclasses
import enum
import inspect
from pathlib import Path

import omnictl
import omnictl.shim
import omnictl.trainers.transformers
from omnictl.cli import _parser
from omnictl.client.results import CallResult, ReplicaInfo, Status, Verdict
from omnictl.client.update import PreparedUpdate
from omnictl_torch.server import Server

RECORD = Path(__file__).with_name("surface.txt")
#: Callers get these from omnictl and never build them, so their constructors are not promised.
RETURNED = (omnictl.Fleet, omnictl.Report, CallResult, PreparedUpdate, ReplicaInfo, Server, Status, Verdict)


def surface():
    homes = (omnictl, omnictl.shim, omnictl.trainers.transformers)
    public = {f"{home.__name__}.{name}": getattr(home, name) for home in homes for name in home.__all__}
    public |= {f"<{kind.__name__}>": kind for kind in RETURNED if kind not in public.values()}
    lines = {line for name, member in public.items() for line in _python(name, member)}
    return sorted(lines | set(_command(_parser())))


def _python(name, member):
    yield name
    if inspect.isclass(member):
        if member not in (*RETURNED, omnictl.shim.Ticket) and not issubclass(member, enum.Enum):
            yield from _arguments(name, member)
        fields = [field.name for field in dataclasses.fields(member)] if dataclasses.is_dataclass(member) else []
        for attribute in {*vars(member), *fields, *getattr(member, "__members__", ())}:
            if not attribute.startswith("_"):
                yield from _python(f"{name}.{attribute}", getattr(member, attribute, None))
    elif inspect.isfunction(member) or inspect.ismethod(member):
        yield from _arguments(name, member)


def _arguments(name, function):
    """A new argument changes no line, unless it is required or moves another."""
    parameters = [it for it in inspect.signature(function).parameters.values() if it.name != "self"]
    required = [it for it in parameters if it.default is it.empty]
    yield f"{name}({', '.join(str(it.replace(annotation=it.empty)) for it in required)})"
    for position, it in enumerate(parameters):
        if it not in required:
            place = "" if it.kind == it.KEYWORD_ONLY else f" at {position}"
            yield f"{name}: {it.name}={it.default!r}{place}"


def _command(parser):
    needed = [it.metavar or it.dest for it in parser._actions if not it.option_strings]
    yield " ".join([f"$ {parser.prog}", *needed, *(it.option_strings[0] for it in parser._actions if _demanded(it))])
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                yield from _command(command)
        elif not isinstance(action, argparse._HelpAction):
            for flag in action.option_strings:
                yield from (f"$ {parser.prog} {flag} {choice}".rstrip() for choice in action.choices or [""])


def _demanded(action):
    return action.option_strings and action.required


if __name__ == "__main__":
    RECORD.write_text("".join(f"{line}\n" for line in surface()))
