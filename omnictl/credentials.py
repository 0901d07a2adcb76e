"""What proves that a peer belongs to the fleet: a token, a certificate, or both. No message here quotes either."""

from __future__ import annotations

import dataclasses
import os
import ssl
from pathlib import Path

from omnictl.errors import Error, Reason

TOKEN_VARIABLE = "OMNICTL_TOKEN"
LONGEST_TOKEN = 4096
_FILES = ("ca", "cert", "key")


def check_token(token: object) -> None:
    """Refuses a token that is no valid header value. gRPC's own complaint would print it."""
    if not (isinstance(token, str) and len(token) <= LONGEST_TOKEN and all("!" <= char <= "~" for char in token)):
        raise Error(
            Reason.INVALID_ARGUMENT,
            f"a token is a string of at most {LONGEST_TOKEN} ASCII characters, with no space or line break; "
            "`openssl rand -hex 32` makes one",
        )


@dataclasses.dataclass(frozen=True)
class Tls:
    """Mutual TLS, from PEM files. Whoever holds a certificate that `ca` signed is let in."""

    ca: str | os.PathLike[str]
    cert: str | os.PathLike[str]
    key: str | os.PathLike[str]
    #: The DNS name that every server's certificate carries. Addresses cannot serve, as workers' are not known ahead.
    name: str = "omnictl"

    def __post_init__(self) -> None:
        for field in _FILES:
            path = getattr(self, field)
            if not isinstance(path, (str, os.PathLike)) or not path or "-----BEGIN" in str(path):
                raise Error(Reason.INVALID_ARGUMENT, f"the TLS {field} must be the path of a PEM file")
            object.__setattr__(self, field, os.path.abspath(os.path.expanduser(path)))
        if not (isinstance(self.name, str) and self.name):
            raise Error(Reason.INVALID_ARGUMENT, "the TLS name must be a DNS name in the servers' certificates")


def with_defaults(token: str | None, tls: Tls | None) -> tuple[str | None, Tls | None]:
    """The checked token and TLS settings. The environment gives what the caller has not."""
    token = token or os.environ.get(TOKEN_VARIABLE) or None
    check_token(token or "")
    check_tls(tls)
    return token, tls or tls_from_env()


def tls_from_env(**given: str | None) -> Tls | None:
    """From $OMNICTL_TLS_CA, _CERT, _KEY and _NAME, where `given` does not say otherwise. None if nothing is set."""
    fields = {key: given.get(key) or os.environ.get(f"OMNICTL_TLS_{key.upper()}") for key in (*_FILES, "name")}
    if not any(fields.values()):
        return None
    if missing := [key for key in _FILES if not fields[key]]:
        first = missing[0]
        raise Error(
            Reason.INVALID_ARGUMENT,
            f"mutual TLS needs a CA, certificate and key; set OMNICTL_TLS_{first.upper()} or pass --tls-{first}",
        )
    return Tls(**{field: value for field, value in fields.items() if value})


def read_tls(tls: Tls) -> tuple[bytes, bytes, bytes]:
    """The CA, the certificate and the key. They are checked first, as gRPC would only fail every handshake."""
    try:
        ca, cert, key = (Path(getattr(tls, field)).read_bytes() for field in _FILES)
    except OSError as error:
        raise Error(Reason.INVALID_ARGUMENT, f"cannot read the TLS file {error.filename}: {error.strerror}") from None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        context.load_verify_locations(tls.ca)
    except ssl.SSLError:
        raise Error(Reason.INVALID_ARGUMENT, f"the TLS CA {tls.ca} holds no PEM certificate") from None
    try:
        context.load_cert_chain(tls.cert, tls.key, password="")  # without one, OpenSSL would prompt
    except ssl.SSLError:
        raise Error(
            Reason.INVALID_ARGUMENT, f"{tls.cert} and {tls.key} are not a PEM certificate and its unencrypted key"
        ) from None
    return ca, cert, key


def check_tls(tls: object) -> None:
    if tls is not None and not isinstance(tls, Tls):
        raise Error(Reason.INVALID_ARGUMENT, "tls must be an omnictl.Tls(ca, cert, key), with the paths of PEM files")
