"""How a server is set up."""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Iterable, Sequence
from typing import Any

from omnictl.credentials import TOKEN_VARIABLE, Tls, with_defaults
from omnictl.errors import Error, Reason

_VARIABLE = "OMNICTL_SETTINGS"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    #: HOST:PORT (port 0 picks a free one) or unix:PATH. In a Ray actor, ray://NAME joins the fleet of that name.
    listen: str = "127.0.0.1:7700"
    #: Not ready before the first update.
    wait_for_weights: bool = False
    #: Not ready before a gateway has compared it with the rest of its fleet.
    wait_for_gateway: bool = False
    #: Whether it catches up from the other replicas of its fleet, and gives them its weights and adapters.
    peers: bool = True
    #: What collective RPC may call: a worker's own method, or "package.module:function".
    methods: Sequence[str] = ()
    #: The folders that paths on the engine's disk may lie in. Needed for such paths unless `listen` is local.
    roots: Sequence[str] = ()
    #: Required of every caller. By default, $OMNICTL_TOKEN.
    token: str | None = dataclasses.field(default=None, repr=False)
    #: Mutual TLS on this server's and its workers' ports. By default, from $OMNICTL_TLS_*.
    tls: Tls | None = None
    #: Allows an address that other hosts can reach with neither a token nor TLS.
    insecure: bool = False
    #: A second address that answers only health, without TLS, for probes that have no certificate.
    health_listen: str | None = None

    def __post_init__(self) -> None:
        for field in ("wait_for_weights", "wait_for_gateway", "peers", "insecure"):
            if getattr(self, field) not in (True, False, None):  # "false" would count as true
                raise Error(Reason.INVALID_ARGUMENT, f"{field} must be True or False, not {getattr(self, field)!r}")
        methods = _listed("methods", self.methods, str, 'names, such as ["generate"] or ["package.module:function"]')
        roots = _listed("roots", self.roots, (str, os.PathLike), "folders")
        token, tls = with_defaults(self.token, self.tls)
        object.__setattr__(self, "methods", methods)
        object.__setattr__(self, "roots", tuple(os.path.abspath(os.path.expanduser(root)) for root in roots))
        object.__setattr__(self, "token", token)
        object.__setattr__(self, "tls", tls)

    @classmethod
    def from_env(cls) -> Settings | None:
        """None unless the process was started by `omnictl launch`."""
        text = os.environ.get(_VARIABLE)
        if not text:
            return None
        fields = json.loads(text)
        return cls(**fields | {"tls": Tls(**fields["tls"]) if fields.get("tls") else None})


def to_env(settings: Settings) -> dict[str, str]:
    """The environment variables that carry `settings` into an engine's process."""
    fields = dataclasses.asdict(settings)
    token = fields.pop("token")
    return {_VARIABLE: json.dumps(fields)} | ({TOKEN_VARIABLE: token} if token else {})


def _listed(field: str, given: Any, kind: Any, what: str) -> tuple[Any, ...]:
    if given is None:
        return ()
    if isinstance(given, Iterable) and not isinstance(given, str):
        items = tuple(given)
        if all(isinstance(item, kind) for item in items):
            return items
    raise Error(Reason.INVALID_ARGUMENT, f"{field} must be a list of {what}, not {given!r}")
