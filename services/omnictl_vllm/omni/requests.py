"""Passes the requests of an `AsyncOmni` through the gate. That is also what `vllm serve --omni` runs."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import uuid
from collections.abc import AsyncIterator, Sequence
from typing import Any

from omnictl.shim import Replica
from omnictl.shim.errors import Reason, listing
from omnictl.shim.requests import AsyncRequest
from omnictl_vllm import admission
from omnictl_vllm.compat import SamplingParams
from omnictl_vllm.omni import compat
from omnictl_vllm.omni.compat import OmniClientError, OmniDiffusionSamplingParams
from omnictl_vllm.own_routes import OmniControls, route_async

#: The key in a stage's `extra_args` that names the adapter. Omni hands a request's adapter to its first stage only.
_ADAPTER_ID = "omnictl_adapter_id"


class Refused(admission.Refused, OmniClientError):
    """Omni's own routes take an HTTP status from this kind of exception."""

    def __init__(self, reason: Reason, message: str) -> None:
        super().__init__(reason, message)
        self.status_code = int(self.http_status)
        self.error_type = reason.name


class Requests:
    """Replaces `AsyncOmni.generate` with one that holds a ticket, and names the adapter to every stage."""

    def __init__(self, omni: Any) -> None:
        self.admission = admission.Admission(omni, Refused)
        self._omni = omni
        self._generate = omni.generate
        self._signature = inspect.signature(type(omni).generate.__get__(omni))

    def install(self) -> None:
        omni = self._omni
        compat.before_each_stage_request(omni, self._prepare)
        compat.default_lora_path(admission.BY_NAME)
        omni.generate = self.generate
        own = self.admission.own
        route_async(omni, OmniControls(own, omni.num_stages), own, self.admission.is_open, Refused)

    async def generate(self, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        call = self._signature.bind(*args, **kwargs).arguments
        replica = self.admission.replica
        adapter = self._adapter_named_in(call, replica)
        request = AsyncRequest()
        async with contextlib.AsyncExitStack() as stack:
            if replica:
                ticket = request.ticket = await self.admission.enter(replica, adapter, request.abort)
                stack.callback(request.close)
                if ticket.adapter is not None and ticket.adapter_id is not None:
                    self._use_adapter(call, ticket.adapter, ticket.adapter_id)
                call["request_id"] = call.get("request_id") or uuid.uuid4().hex
                # Omni has the request by the time that this task next waits.
                request.submitted(functools.partial(self._omni.abort, call["request_id"]))
            outputs = await stack.enter_async_context(contextlib.aclosing(self._generate(**call)))
            async for output in outputs:
                # Aborted text says so in its finish reason. For anything else, Omni would report an empty success.
                if request.aborted and output.finished and output.final_output_type != "text":
                    raise Refused(Reason.ABORTED, "an update or a pause has aborted this request; send it again")
                if replica and output.finished and output.stage_id == self._omni.num_stages - 1:
                    request.close()  # The caller may update the weights before it asks for more.
                yield output

    def _adapter_named_in(self, call: dict[str, Any], replica: Replica | None) -> str | None:
        named = [call.get("lora_request"), *(getattr(params, "lora_request", None) for params in self._params(call))]
        names = set(filter(None, (self.admission.adapter_in(request, replica) for request in named)))
        if len(names) > 1:
            message = f"a request takes one adapter, not {listing(sorted(names))}; one can cover several components"
            raise Refused(Reason.INVALID_ARGUMENT, message)
        return names.pop() if names else None

    def _params(self, call: dict[str, Any]) -> Sequence[Any]:
        """Each stage's sampling parameters, as far as the caller gave them."""
        given = call.get("sampling_params_list")
        if given is not None:
            return given if isinstance(given, Sequence) else [given]
        first = call.get("sampling_params")
        return [] if first is None else [first, *self._omni.default_sampling_params_list[1:]]

    def _use_adapter(self, call: dict[str, Any], name: str, adapter_id: int) -> None:
        """Names the adapter to every stage. A stage that holds no part of it runs its base model."""
        resolved = self.admission.resolved(name, adapter_id)
        first = self._omni.engine.stage_vllm_configs[0]
        given = self._params(call) or self._omni.resolve_sampling_params_list(None, allow_delta_coercion=True)
        stages = call["sampling_params_list"] = [copy.copy(params) for params in given]
        for params in stages:
            if isinstance(params, SamplingParams):
                params.extra_args = {**(params.extra_args or {}), _ADAPTER_ID: adapter_id}
            elif isinstance(params, OmniDiffusionSamplingParams) and _may_replace(params.lora_request, name):
                params.lora_request = resolved
        if _may_replace(call.get("lora_request"), name):
            takes_it = first is not None and first.lora_config and not call.get("entry_stage_id")
            call["lora_request"] = resolved if takes_it else None

    def _prepare(self, request: Any, config: Any) -> None:
        """Gives a request for an autoregressive stage its cache salt and its adapter."""
        self.admission.salt(request)
        adapter_id = (getattr(request.sampling_params, "extra_args", None) or {}).get(_ADAPTER_ID, -1)
        # An HTTP caller can set `extra_args` too, and an exception here would stop the orchestrator.
        valid = isinstance(adapter_id, int) and 0 <= adapter_id < admission.ID_BASE
        if valid and config.lora_config and request.lora_request is None:
            request.lora_request = self.admission.resolved("", adapter_id)


def _may_replace(lora_request: Any, name: str) -> bool:
    """Whether our adapter may take the place of `lora_request`. Not if that names another, which Omni loads itself."""
    return lora_request is None or lora_request.lora_name == name
