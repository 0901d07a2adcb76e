"""How every engine's HTTP server answers a refusal."""

from __future__ import annotations

from http import HTTPStatus

from omnictl.errors import Reason

_STATUS = {
    Reason.INVALID_ARGUMENT: HTTPStatus.BAD_REQUEST,
    Reason.UNKNOWN_ADAPTER: HTTPStatus.NOT_FOUND,
    Reason.USE_REPLICA: HTTPStatus.CONFLICT,
}


def http_status(reason: Reason) -> HTTPStatus:
    return _STATUS.get(reason, HTTPStatus.SERVICE_UNAVAILABLE)
