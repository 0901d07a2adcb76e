"""Gives the gate's refusals their HTTP status, and lets an HTTP request name an adapter."""

import functools
import sys
from typing import Any

import fastapi
from fastapi.requests import HTTPConnection
from fastapi.responses import JSONResponse

from omnictl.shim import http
from omnictl.shim.errors import Error, unknown_adapter
from omnictl_sglang.omni.admission import Admission, lora_path

#: Each module that turns a failed generation into a status has its own reference to this function.
CLASSIFIER = "generation_error_status_code"


@functools.cache
def install() -> None:
    """Patches every app that sglang-omni creates from now on."""
    from omnictl_sglang.omni.compat import openai_api

    stock = getattr(openai_api, CLASSIFIER)

    def status_of(error: BaseException) -> int:
        return int(http.http_status(error.reason)) if isinstance(error, Error) else stock(error)

    for name, module in list(sys.modules.items()):
        if name.startswith("sglang_omni.") and vars(module).get(CLASSIFIER) is stock:
            setattr(module, CLASSIFIER, status_of)
    openai_api.FastAPI = _app


def _app(**options: Any) -> fastapi.FastAPI:
    app = fastapi.FastAPI(**options, dependencies=[fastapi.Depends(_before_route)])
    app.add_middleware(lambda app: functools.partial(http.serve, app))

    @app.exception_handler(Error)
    def refuse(_: fastapi.Request, error: Error) -> JSONResponse:
        return JSONResponse({"detail": error.message}, http.http_status(error.reason))

    @app.get("/v1/models", include_in_schema=False)  # The first route for a path is the one that answers.
    def models() -> dict[str, Any]:
        from omnictl_sglang.omni.compat import ModelCard, ModelList

        base, admission = app.state.model_name, _admission(app)
        names = [base, *(admission.adapters if admission else ())]
        return ModelList(data=[ModelCard(id=name, root=base, created=0) for name in names]).model_dump()

    return app


async def _before_route(request: HTTPConnection) -> None:
    """Refuses a request early, and notes its adapter. The gate refuses too, but a stream has sent its 200 by then."""
    admission, path = _admission(request.app), request.url.path.removeprefix(request.scope.get("root_path", ""))
    if admission is None or admission.warming_up:
        return
    admission.bases.add(request.app.state.model_name)
    if not isinstance(request, fastapi.Request) or request.method != "POST":
        return
    if not path.startswith(("/generate", "/v1/")) or path.startswith("/v1/audio/voices"):
        return
    if refusal := admission.refusal():
        raise Error(refusal.reason, refusal.message)
    try:
        is_json = "json" in request.headers.get("content-type", "")
        body = await (request.json() if is_json else request.form())
        named, model = body.get("lora_path"), body.get("model")
    except (ValueError, AttributeError):  # The route says what is wrong with the body.
        return
    name = admission.adapter(named, model)
    if name is not None and name not in admission.adapters:
        raise unknown_adapter(name, admission.adapters)
    lora_path.set(name)


def _admission(app: Any) -> Admission | None:
    return getattr(app.state.client.coordinator, "omnictl_admission", None)
