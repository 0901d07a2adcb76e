"""Lists what omnictl offers beside the protos, and which of that the manual shows.

`python -m tests.system.manual.surface` adds what the manual shows to surface.txt, the list of what is promised.
"""

import argparse
import ast
import contextlib
import dataclasses
import enum
import importlib.metadata
import importlib.util
import inspect
import io
import json
import re
import tempfile
from pathlib import Path

import omnictl
import omnictl.shim
import omnictl.trainers.megatron
import omnictl.trainers.transformers
import omnictl.trainers.trl
import omnictl_verl
import omnictl_vllm
from omnictl import telemetry
from omnictl.cli import _parser, main
from omnictl.client.pending import PendingUpdate
from omnictl.client.results import CallResult, PastUpdate, ReplicaInfo, Status, Verdict
from omnictl.client.updater import PreparedUpdate
from omnictl.replica.gate import Gate
from omnictl.v1.engine_service_pb2 import ReplicaStatus
from omnictl.v1.types_pb2 import Lora
from omnictl_torch.hosted import HostedModel
from omnictl_torch.server import Server
from tests.helpers.paths import ROOT
from tests.system.cli.policy import Policy, save_adapter, save_checkpoint
from tests.system.manual.pages import PAGES

RECORD = Path(__file__).with_name("surface.txt")
#: Callers get these from omnictl and never name or build them.
UNNAMED = (CallResult, Gate, PastUpdate, PendingUpdate, PreparedUpdate, ReplicaInfo, Server, Status, Verdict)
NOT_BUILT = (*UNNAMED, omnictl.Fleet, omnictl.Report, omnictl.shim.Ticket)
#: Of these classes, only so much is promised.
ONLY = {
    Gate: {"enter", "enter_async"},
    omnictl.shim.Replica: {"address", "close", "gate", "not_ready"},
    omnictl.shim.Ticket: {"adapter_id", "close", "epoch"},
    omnictl.trainers.transformers.SyncCallback: set(),  # its methods are transformers' to name
}
#: Only the embedded engine may use it.
PRIVATE_NAMES = {"omnictl.shim.Engine.requests"}
#: What users write and omnictl looks for, each under a module that must go on spelling it.
WORDS = {
    "omnictl/rpc/address.py": {"address": ["unix:"]},
    "omnictl/ray.py": {"address": ["ray://"]},
    "omnictl/rpc/server.py": {"health service": ["liveness"]},
    "omnictl/engines.py": {"entry-point group": ["omnictl.engines"]},
    "omnictl/gateway/discovery.py": {"gateway address": ["dns://"]},
    "services/omnictl_torch/model.py": {
        "embedded hook": ["load_weights", "process_weights_after_loading", "unprocessed_parameters"]
    },
    "services/omnictl_torch/hosted.py": {"generate result": ["logprobs", "text", "tokens", "version", "versions"]},
}
#: Only `omnictl launch` writes it.
PRIVATE_VARIABLES = {"OMNICTL_SETTINGS"}


def surface():
    kinds = (_names(), _command(_parser()), _json_keys(), _words(), _variables(), _engine_options(), _integrations())
    return sorted({line for kind in kinds for line in kind} - PRIVATE_NAMES)


def shown(lines):
    """Those of `lines` whose names all stand in the manual's code. Flags count by their Python spelling too."""
    text = "\n".join((ROOT / page).read_text() for page in PAGES)
    code = " ".join(re.findall(r"```.*?```|`[^`\n]+`", text, re.DOTALL))
    words = set(re.findall(r"\w+", code.replace("-", "_").replace("__", " ")))
    return {line for line in lines if words.issuperset(_names_in(line))}


def _names_in(line):
    """Empty for a line that is neither a Python name nor a flag. The manual describes those in prose."""
    if python := re.match(r"(?:omnictl|<\w+>)((?:\.\w+)+)(?:: (\w+)=)?", line):
        return [name for name in (*python[1].split("."), python[2]) if name]
    return [flag.replace("-", "_") for flag in re.findall(r"^\$ .* --([\w-]+)", line)]


def _names():
    homes = (omnictl, omnictl.shim, omnictl.trainers.megatron, omnictl.trainers.transformers, omnictl.trainers.trl)
    public = {f"{home.__name__}.{name}": getattr(home, name) for home in homes for name in home.__all__}
    public |= {f"<{kind.__name__}>": kind for kind in UNNAMED}
    public["generate"] = HostedModel.generate
    for name, member in public.items():
        yield from _python(name, member)
    for field in dataclasses.fields(omnictl.shim.Settings):
        yield from (f"omnictl.{name}: {field.name}={field.default!r}" for name in ("attach", "serve"))


def _python(name, member):
    yield name
    if inspect.isclass(member):
        if member not in (*NOT_BUILT, omnictl.shim.Settings) and not issubclass(member, enum.Enum):
            yield from _arguments(name, member)
        if hasattr(member, "__enter__"):
            yield f"{name} in a with statement"
        if abstract := getattr(member, "__abstractmethods__", ()):
            yield f"{name} requires {', '.join(sorted(abstract))}"
        attributes = _attributes(member)
        for attribute in attributes & ONLY.get(member, attributes):
            yield from _python(f"{name}.{attribute}", getattr(member, attribute, None))
    elif inspect.isfunction(member) or inspect.ismethod(member):
        yield from _arguments(name, member)


def _attributes(kind):
    """Those of the class, and those that its methods give an instance."""
    own = [base for base in kind.__mro__ if base.__module__.startswith("omnictl")]
    names = {name for base in own for name in (*vars(base), *inspect.get_annotations(base))}
    for base in own:
        for node in ast.walk(ast.parse(inspect.getsource(base))):
            match node:
                case ast.Attribute(ast.Name("self"), name, ast.Store()):
                    names.add(name)
    return {name for name in (*names, *getattr(kind, "__members__", ())) if not name.startswith("_")}


def _arguments(name, function):
    """A new argument changes no line, unless it is required or moves another."""
    parameters = [
        parameter for parameter in inspect.signature(function).parameters.values() if parameter.name != "self"
    ]
    required = [parameter for parameter in parameters if parameter.default is parameter.empty]
    yield f"{name}({', '.join(str(parameter.replace(annotation=parameter.empty)) for parameter in required)})"
    for position, parameter in enumerate(parameters):
        if parameter not in required:
            place = "" if parameter.kind == parameter.KEYWORD_ONLY else f" at {position}"
            yield f"{name}: {parameter.name}={parameter.default!r}{place}"


def _command(parser):
    needed = [action.metavar or action.dest for action in parser._actions if not action.option_strings]
    yield " ".join(
        [f"$ {parser.prog}", *needed, *(action.option_strings[0] for action in parser._actions if _demanded(action))]
    )
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                yield from _command(command)
        elif not isinstance(action, argparse._HelpAction):
            for flag in action.option_strings:
                yield from (f"$ {parser.prog} {flag} {choice}".rstrip() for choice in action.choices or [""])


def _demanded(action):
    return action.option_strings and action.required


def _json_keys():
    """From what the commands print. The fields of a message are left to the protos' own check."""
    with (
        tempfile.TemporaryDirectory() as folder,
        omnictl.serve(Policy(0), listen="127.0.0.1:0", methods=["answer"]) as server,
    ):
        weights, adapter = save_checkpoint(Path(folder, "weights"), 1), save_adapter(Path(folder, "adapter"))
        for command, words, message in [
            ("push", ["push", weights], None),
            ("verify", ["verify", weights], None),
            ("lora add", ["lora", "add", "policy", adapter], None),
            ("lora list", ["lora", "list"], Lora),
            ("status", ["status"], ReplicaStatus),
            ("history", ["history"], None),
            ("call", ["call", "answer"], None),
            ("doctor", ["doctor", "--device", "cpu"], None),
            ("any failure", ["lora", "remove", "absent"], None),
        ]:
            with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.redirect_stderr(io.StringIO()):
                main([*map(str, words), "--json", "--to", server.address])
            fields = message.DESCRIPTOR.fields_by_name if message else ()
            yield from (f"--json of {command}: {path}" for path in _paths(json.loads(printed.getvalue()), fields))


def _paths(document, but, prefix=""):
    for key, value in document.items():
        if not (prefix and key in but and key != "state"):
            yield prefix + key
            for inner in value if isinstance(value, list) else [value]:
                if isinstance(inner, dict):
                    yield from _paths(inner, but, f"{prefix}{key}.")


def _words():
    for path, kinds in WORDS.items():
        texts = _texts(ROOT / path)
        yield from (f"{kind} {word}" for kind, words in kinds.items() for word in words if word in texts)
    for name, (kind, unit, _) in telemetry.INSTRUMENTS.items():
        yield f"metric omnictl.{name}, a {kind} in {unit}"
    for path in _modules():
        for node in ast.walk(ast.parse(path.read_text())):
            match node:
                case ast.Call(ast.Attribute(ast.Name("telemetry"), "record"), [ast.Constant(name), *_], keywords):
                    attributes = ["replica", *(keyword.arg for keyword in keywords)]
                    yield from (f"metric omnictl.{name} by omnictl.{attribute}" for attribute in attributes)


def _variables():
    """Each is read by its whole name somewhere, or shown so in a command's help."""
    found = {name for path in _modules() for text in _texts(path) for name in re.findall(r"\bOMNICTL_\w*[A-Z]\b", text)}
    return (f"variable {name}" for name in found - PRIVATE_VARIABLES)


def _engine_options():
    """Read from the source, since an engine's module imports the engine."""
    for path in (ROOT / "services").glob("**/*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            match node:
                case ast.Assign([ast.Name("options" | "OPTIONS")], ast.Dict(keys, values)) | ast.AnnAssign(
                    ast.Name("options" | "OPTIONS"), _, ast.Dict(keys, values)
                ):
                    engine = path.relative_to(ROOT / "services").parts[0].removeprefix("omnictl_")
                    for key, kind in zip(keys, map(ast.unparse, values), strict=True):
                        if key and kind in ("bool", "int", "str"):
                            yield f"engine option of {engine}: {ast.literal_eval(key)}, a {kind}"


def _integrations():
    """The names that stand in other programs' settings."""
    distribution = importlib.metadata.distribution("omnictl-rl")
    yield from (f"extra {extra}" for extra in distribution.metadata.get_all("Provides-Extra"))
    plugins = [entry for entry in distribution.entry_points if not entry.group.startswith("omnictl.")]
    yield from (f"entry point {entry.name} in {entry.group}" for entry in plugins)
    yield f"vllm worker_extension_cls=omnictl_vllm.{omnictl_vllm.WorkerExtension.__name__}"
    rollouts = [value for name, value in vars(omnictl_verl).items() if name.endswith("ROLLOUT")]
    yield from (f"verl rollout.name={name}" for name in rollouts)
    yield f"verl checkpoint_engine.backend={omnictl_verl.BACKEND}"
    yield f"verl checkpoint_engine.custom_backend_module={importlib.util.find_spec('omnictl_verl.standalone').name}"


def _modules():
    return [path for folder in ("omnictl", "services") for path in (ROOT / folder).glob("**/*.py")]


def _texts(path):
    nodes = ast.walk(ast.parse(path.read_text()))
    return {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}


if __name__ == "__main__":
    promised = {*RECORD.read_text().splitlines(), *shown(surface())}
    RECORD.write_text("".join(f"{line}\n" for line in sorted(promised)))
