"""`connect`, and the `Fleet` that it returns."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Concatenate, ParamSpec, TypeVar

from omnictl import history, values
from omnictl.client import requests, status
from omnictl.client.connections import Connections
from omnictl.client.pending import PendingUpdate
from omnictl.client.pool import UpdaterPool
from omnictl.client.requests import UpdateArguments
from omnictl.client.results import CallResult, OnEngine, PastUpdate, Report, Status, Verdict
from omnictl.client.updater import PreparedUpdate, Updater
from omnictl.credentials import Tls, with_defaults
from omnictl.deadline import DEFAULT_SECONDS, Deadline
from omnictl.errors import Error, Reason, from_failure, located
from omnictl.fanout import Calls, call_all, combined
from omnictl.rpc import stubs
from omnictl.rpc.channel import Channel
from omnictl.rpc.stubs import Reply, Request, Rpc
from omnictl.v1 import engine_service_pb2 as engines
from omnictl.v1 import weight_service_pb2 as weights
from omnictl.v1.lora_service_pb2 import RemoveLoraRequest

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


def connect(
    *addresses: str,
    token: str | None = None,
    tls: Tls | None = None,
    process_group: Any = None,
    resident: bool = False,
    timeout: float = DEFAULT_SECONDS,
) -> Fleet:
    """Connects to replicas or gateways, each HOST:PORT or unix:PATH. They need not be up yet.

    `token` and `tls` default to $OMNICTL_TOKEN and $OMNICTL_TLS_*. With a `process_group`, all its ranks make
    each update together. `resident` promises that the GPU tensors sent stay allocated, so that workers
    can keep them mapped. `timeout` is for a call that is given none.
    """
    if not addresses:
        raise Error(Reason.INVALID_ARGUMENT, 'give at least one address, such as "127.0.0.1:7700"')
    Deadline(timeout)  # refuses a bad timeout now
    connections = Connections(addresses, *with_defaults(token, tls))
    return Fleet(connections, Updater(connections, resident, process_group), timeout)


def _with_arguments_of(
    build: Callable[Concatenate[Fleet, _Parameters], UpdateArguments],
) -> Callable[[Callable[[Fleet, UpdateArguments], _Result]], Callable[Concatenate[Fleet, _Parameters], _Result]]:
    """Gives a method the signature of `build`, and passes it what `build` returns.

    So `update_weights`, `start_update` and `prepare` share one list of arguments, as do `add_lora` and
    `start_add_lora`.
    """

    def decorate(
        method: Callable[[Fleet, UpdateArguments], _Result],
    ) -> Callable[Concatenate[Fleet, _Parameters], _Result]:
        @functools.wraps(method)
        def public(self: Fleet, /, *args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
            return method(self, build(self, *args, **kwargs))

        returned = inspect.signature(method).return_annotation
        public.__signature__ = inspect.signature(build).replace(return_annotation=returned)  # type: ignore[attr-defined]
        return public

    return decorate


class Fleet:
    """The replicas that are updated together, as `omnictl.connect` returns them.

    Any thread may call a fleet. Every failure is an `omnictl.Error`.
    """

    def __init__(self, connections: Connections, updater: Updater, timeout: float) -> None:
        self._connections = connections
        self._updater = updater
        self._timeout = timeout
        self._pool = UpdaterPool(updater)
        self._close = weakref.finalize(self, _close, connections, self._pool, os.getpid())
        self._close.atexit = False

    def _weights_arguments(
        self,
        source: Any,
        *,
        version: int | None = None,
        update_id: str | None = None,
        rewind: bool = False,
        partial: bool = False,
        merge: bool | None = None,
        ignore: Sequence[str] = (),
        component: str | None = None,
        in_flight: str = "drain",
        grace: float | None = None,
        transport: str = "auto",
        delta: bool = False,
        keep_previous: bool = False,
        min_replicas: int | None = None,
        max_staging_bytes: int | None = None,
        engine_options: Mapping[str, bool | int | str] | None = None,
        progress: Callable[[int, int | None], None] | None = None,
        timeout: float | None = None,
    ) -> UpdateArguments:
        update = requests.update(
            source,
            in_flight,
            engine_options,
            version=version,
            update_id=update_id,
            rewind=rewind,
            partial=partial,
            component=component,
            keep_previous=keep_previous,
            grace=grace,
        )
        return UpdateArguments(
            update,
            source,
            merge=merge,
            transport=transport,
            delta=delta,
            min_replicas=min_replicas or 0,
            max_staging_bytes=max_staging_bytes,
            progress=progress,
            ignore=ignore,
            seconds=self._seconds(timeout),
        )

    @_with_arguments_of(_weights_arguments)
    def update_weights(self, arguments: UpdateArguments) -> Report:
        """Sends every replica a module, a mapping, (name, tensor) pairs, a checkpoint's path or `OnEngine(path)`."""
        return self._pool.run(arguments)

    @_with_arguments_of(_weights_arguments)
    def start_update(self, arguments: UpdateArguments) -> PendingUpdate:
        """Runs `update_weights` in the background. It copies the source, and returns once that may change again."""
        return self._pool.start(arguments, self)

    @_with_arguments_of(_weights_arguments)
    @contextlib.contextmanager
    def prepare(self, arguments: UpdateArguments) -> Iterator[PreparedUpdate]:
        """Runs `update_weights` in two steps, for a `with` block. The update is aborted unless the block commits it."""
        with self._pool.prepare(arguments) as update:
            yield update

    def rollback(
        self,
        *,
        lora: str | None = None,
        update_id: str | None = None,
        in_flight: str = "drain",
        grace: float | None = None,
        timeout: float | None = None,
    ) -> Report:
        """Returns to the weights that the last update kept with `keep_previous`, as a new version.

        With `lora`, it returns to what the last update of that adapter kept.
        """
        update = requests.update(None, in_flight, None, grace=grace, update_id=update_id, previous=True)
        if lora is not None:
            with requests.checked("lora"):
                update.lora.name = lora
        return self._pool.run(UpdateArguments(update, seconds=self._seconds(timeout)))

    def _adapter_arguments(
        self,
        name: str,
        source: Any,
        *,
        config: Any = None,
        adapter: str | None = None,
        component: str | None = None,
        ignore: Sequence[str] = (),
        version: int | None = None,
        rewind: bool = False,
        in_flight: str = "drain",
        grace: float | None = None,
        update_id: str | None = None,
        keep_previous: bool = False,
        transport: str = "auto",
        min_replicas: int | None = None,
        timeout: float | None = None,
    ) -> UpdateArguments:
        if not isinstance(name, str):
            raise Error(Reason.INVALID_ARGUMENT, 'the name comes first, as a string: add_lora("policy", peft_model)')
        with requests.checked("name or adapter"):
            target = weights.LoraTarget(name=name, adapter=adapter if isinstance(source, OnEngine) else None)
        update = requests.update(
            source,
            in_flight,
            None,
            grace=grace,
            update_id=update_id,
            version=version,
            rewind=rewind,
            component=component,
            keep_previous=keep_previous,
            lora=target,
        )
        update.lora.SetInParent()
        if isinstance(source, OnEngine):
            update.lora.peft_config = requests.peft_config(config)
        else:
            from omnictl.sources.adapter import read_adapter

            source = functools.partial(
                read_adapter, source, config=config, adapter=adapter, component=update.component, ignore=ignore
            )
        seconds = self._seconds(timeout)
        return UpdateArguments(
            update, source, transport=transport, min_replicas=min_replicas or 0, ignore=ignore, seconds=seconds
        )

    @_with_arguments_of(_adapter_arguments)
    def add_lora(self, arguments: UpdateArguments) -> Report:
        """Adds a PEFT model's adapter, a saved one, or tensors with a `config`. It replaces one of that name."""
        return self._pool.run(arguments)

    @_with_arguments_of(_adapter_arguments)
    def start_add_lora(self, arguments: UpdateArguments) -> PendingUpdate:
        """Runs `add_lora` in the background. It copies the adapter, and returns once that may change again."""
        return self._pool.start(arguments, self)

    def remove_lora(self, name: str, *, timeout: float | None = None) -> None:
        """Removes an adapter, with which running requests still finish.

        It is an error only if no replica has the adapter.
        """
        with requests.checked("name"):
            RemoveLoraRequest(name=name)
        self._connections.remove_adapter(name, self._in_turn(timeout, name))

    def verify(
        self,
        source: Any,
        *,
        lora: str | None = None,
        config: Any = None,
        adapter: str | None = None,
        component: str | None = None,
        merge: bool | None = None,
        ignore: Sequence[str] = (),
        timeout: float | None = None,
    ) -> Verdict:
        """Compares a source with the engines' live memory.

        With `lora`, it compares a source as `add_lora` takes it with what the engines were given under that name.
        """
        if lora is not None:
            from omnictl.client.verify_adapter import verify_adapter
            from omnictl.sources.adapter import read_adapter

            if not lora or merge is not None:
                raise Error(Reason.INVALID_ARGUMENT, "`lora` is an adapter's name, and goes without `merge`")
            ours = read_adapter(source, config=config, adapter=adapter, component=component or "", ignore=ignore)
            return verify_adapter(lora, *ours, self._described(component, timeout, digests=True, lora=lora))
        if config is not None or adapter is not None:
            raise Error(Reason.INVALID_ARGUMENT, "`config` and `adapter` are for an adapter; name it with `lora`")
        from omnictl.client.verify import verify
        from omnictl.sources.source import Selection

        selection = Selection(component or "", merge, ignore)
        held = self._described(component, timeout, digests=True)
        return verify(source, selection, held, self._updater.group, self._deadline(timeout))

    def describe(
        self, *, component: str | None = None, digests: bool = False, timeout: float | None = None
    ) -> dict[str, list[weights.WeightInfo]]:
        """Lists the tensors that each replica holds, by the replica's address."""
        described = self._described(component, timeout, digests=digests)
        return {replica: list(listed.weights) for replica, listed in described.items()}

    def _described(
        self, component: str | None, timeout: float | None, *, digests: bool, lora: str = ""
    ) -> dict[str, weights.DescribeWeightsResponse]:
        with requests.checked("component or lora"):
            request = weights.DescribeWeightsRequest(component=component, digests=digests, lora=lora)
        seconds = self._in_turn(timeout, lora).left()
        streams = [channel.stream(stubs.DescribeWeights, request, seconds) for channel in self._connections.channels()]
        held: dict[str, weights.DescribeWeightsResponse] = {}
        for stream in streams:
            for page in stream:
                held.setdefault(page.header.replica, weights.DescribeWeightsResponse()).MergeFrom(page)
        return held

    def status(self, *, timeout: float | None = None) -> Status:
        """Returns each replica's status.

        A replica that does not answer is listed as unreachable, and it is an error only if none answers.
        """
        return status.status(self._connections.channels(), self._deadline(timeout))

    def history(self, *, timeout: float | None = None) -> list[PastUpdate]:
        """Lists the outcomes of the latest updates, oldest first, as the replicas that answer remember them."""
        return list(map(PastUpdate._of, history.of_fleet(self._connections.channels(), self._deadline(timeout))))

    def watch(self, *, timeout: float | None = None) -> Iterator[Status]:
        """Yields the status now, and again at each change. `timeout` limits only the wait for the first."""
        return self._watched(self._connections.channels(), self._deadline(timeout))

    def _watched(self, channels: Sequence[Channel], deadline: Deadline) -> Iterator[Status]:
        """This generator holds `self`, so that a fleet which the caller keeps no reference to stays open."""
        yield from status.watch(channels, deadline)

    def wait_ready(self, *, serving: bool = True, timeout: float | None = None) -> None:
        """Waits until every replica would answer a request, or with `serving=False` until each can take an update."""
        self._updater.warm_up()
        deadline = self._deadline(timeout)

        def shortfall() -> list[Error]:
            self._connections.survey(deadline)
            return status.shortfall(self._connections.channels(), serving, deadline)

        status.wait_for(shortfall, deadline)

    def call(
        self,
        method: str,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        stages: Sequence[int] | None = None,
        ranks: Sequence[int] | None = None,
        check: bool = True,
        timeout: float | None = None,
    ) -> list[CallResult]:
        """Calls a listed worker method. With `check`, an error on any rank is raised; without, it is in its result."""
        with requests.checked("an argument of call"):
            request = engines.CollectiveRpcRequest(
                method=method,
                args=map(values.encode, requests.listed(args, "args")),
                kwargs={name: values.encode(value) for name, value in (kwargs or {}).items()},
                stages=requests.listed(stages, "stages"),
                ranks=requests.listed(ranks, "ranks"),
            )
        results = [
            _result(result) for reply in self._call(stubs.CollectiveRpc, request, timeout) for result in reply.results
        ]
        if check and (errors := [result.error for result in results if result.error]):
            raise combined(errors)
        return results

    def pause(self, *, in_flight: str = "drain", timeout: float | None = None) -> None:
        """Makes new requests wait until `resume`."""
        self._call(stubs.Pause, engines.PauseRequest(in_flight=values.in_flight(in_flight)), timeout)

    def resume(self, *, timeout: float | None = None) -> None:
        """Ends a `pause`, so that the waiting requests run."""
        self._call(stubs.Resume, engines.ResumeRequest(), timeout)

    def sleep(
        self,
        level: int = 1,
        tags: Sequence[str] | None = None,
        *,
        in_flight: str = "drain",
        timeout: float | None = None,
    ) -> None:
        """Frees device memory. Level 1 keeps the weights in host memory; after level 2 they must be sent again."""
        if level not in (1, 2):
            raise Error(Reason.INVALID_ARGUMENT, f"sleep takes level 1 or 2, not {level!r}")
        with requests.checked("tags"):
            request = engines.SleepRequest(
                level=level, tags=requests.listed(tags, "tags"), in_flight=values.in_flight(in_flight)
            )
        calls = Calls(self._connections.channels(), stubs.Sleep, request, self._in_turn(timeout))
        self._pool.release_staging()
        _, errors = calls.outcomes()
        if errors:
            raise combined(errors.values())

    def wake(self, tags: Sequence[str] | None = None, *, timeout: float | None = None) -> None:
        """Takes back the device memory that `sleep` freed, or only the parts that `tags` names."""
        with requests.checked("tags"):
            request = engines.WakeRequest(tags=requests.listed(tags, "tags"))
        self._call(stubs.Wake, request, timeout)

    def close(self) -> None:
        """Waits for background updates, frees the staging memory, and has the workers unmap the trainer's memory."""
        try:
            self._pool.wait_for_background(None)
        finally:
            self._close()

    def __enter__(self) -> Fleet:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _call(self, method: Rpc[Request, Reply], request: Request, timeout: float | None) -> list[Reply]:
        return call_all(self._connections.channels(), method, request, self._deadline(timeout))

    def _seconds(self, timeout: float | None) -> float:
        return self._timeout if timeout is None else timeout

    def _deadline(self, timeout: float | None) -> Deadline:
        return Deadline(self._seconds(timeout))

    def _in_turn(self, timeout: float | None, adapter: str = "") -> Deadline:
        """Waits for the background updates that a call must follow, and returns the call's deadline."""
        deadline = self._deadline(timeout)
        self._pool.wait_for_background(deadline, adapter)
        return deadline


def _close(connections: Connections, pool: UpdaterPool, pid: int) -> None:
    if os.getpid() == pid:
        pool.close()
        connections.close()


def _result(result: engines.RankResult) -> CallResult:
    replica, rank = result.header.replica, result.header.rank
    place = f"{replica} stage {rank.stage} rank {rank.rank}"
    error = located(from_failure(result.failure), place) if result.HasField("failure") else None
    return CallResult(replica, rank.stage, rank.rank, values.decode(result.value), error)
