"""Turns a `vllm serve` command line into one that has omnictl inside."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from pathlib import Path

from omnictl.shim.errors import Error, Reason
from omnictl_vllm import limits
from omnictl_vllm.extension import beside

# Not an endpoint plugin: one loads only if VLLM_PLUGINS names it, which shuts out every plugin that it does not
# name, and vLLM goes on serving when a plugin fails.
_MIDDLEWARE = "omnictl_vllm.server.Middleware"


def is_serve(argv: list[str]) -> bool:
    programs = ("vllm", "vllm-omni", "vllm.entrypoints.cli.main")
    return any(Path(program).name in programs and verb == "serve" for program, verb in itertools.pairwise(argv))


def with_extension(argv: list[str]) -> list[str]:
    # The last value of a flag wins, also over a --config file.
    return [*argv, "--worker-extension-cls", beside(_option(argv, "worker-extension-cls"))]


def with_front_end(argv: list[str], env: Mapping[str, str]) -> list[str]:
    limits.check_flags(lambda flag: _is_on(argv, flag))  # Now, and not once the model has loaded.
    if _is_on(argv, "headless"):
        return argv
    for flag in ("grpc", "data-parallel-multi-port-external-lb"):
        if _is_on(argv, flag):
            raise Error(Reason.UNIMPLEMENTED, f"omnictl runs in one HTTP front end; start vLLM without --{flag}")
    if env.get("VLLM_USE_RUST_FRONTEND", "0") != "0":
        raise Error(Reason.UNIMPLEMENTED, "omnictl runs in vLLM's Python front end; unset VLLM_USE_RUST_FRONTEND")
    count = _option(argv, "api-server-count", "-asc")
    if count not in (None, "1"):
        raise Error(
            Reason.INVALID_ARGUMENT,
            f"every request must pass one gate, so omnictl needs one front end, not {count}; drop --api-server-count",
        )
    # Left alone, vLLM starts a front end for each data-parallel rank.
    return [*argv, "--api-server-count", "1", "--middleware", _MIDDLEWARE]


def _is_on(argv: list[str], name: str) -> bool:
    """Whether a switch is given, or a number that is off at 0 has another value."""
    value = _option(argv, name)
    given = value is not None or _last(argv, f"--{name}") is not None
    return given and value not in ("0", "0.0", "False")


def _option(argv: list[str], name: str, *short: str) -> str | None:
    """A flag's value on the command line, or else in the --config file."""
    value = _last(argv, f"--{name}", *short) or _configured(argv).get(name)
    return None if value is None else str(value)


def _last(argv: list[str], *flags: str) -> str | None:
    """The value after the last use of any of `flags`."""
    found = None
    for word, following in itertools.pairwise([*argv, ""]):
        flag, equals, value = word.partition("=")
        if flag.replace("_", "-") in flags:
            found = value if equals else following
    return found


def _configured(argv: list[str]) -> dict[str, object]:
    path = _last(argv, "--config")
    if not path:
        return {}
    import yaml  # type: ignore[import-untyped, unused-ignore]

    try:
        return {key.replace("_", "-"): value for key, value in (yaml.safe_load(Path(path).read_text()) or {}).items()}
    except (OSError, yaml.YAMLError, AttributeError) as error:
        raise Error(Reason.INVALID_ARGUMENT, f"cannot read vLLM's --config file {path}: {error}") from error
