"""Six processes, set up by nothing but OTEL_* variables, report one update to a real OTLP receiver."""

import os
import subprocess
import sys
import textwrap

import pytest
import torch

import omnictl
from tests.system.faults.actors import SPECS
from tests.system.faults.site import Site, eventually, in_process

TOKEN = "not-for-any-trace"
PREPARE = "trainer:update/trainer:prepare"
COMMIT = "trainer:update/trainer:commit"
BOTH = ("embedded", "replica")
TREE = {
    f"{PREPARE}/trainer:transfer",
    f"{COMMIT}/trainer:transfer",
    *(f"{PREPARE}/gateway:PrepareUpdate/replica:PrepareUpdate/{rank}:Stage" for rank in ("rank0", "rank1")),
    f"{PREPARE}/gateway:PrepareUpdate/embedded:PrepareUpdate/embedded:Stage",
    *(
        f"{COMMIT}/gateway:{call}/{role}:{call}/{role}:{step}"
        for role in BOTH
        for call, steps in (("DrainUpdate", ("pause", "drain")), ("CommitUpdate", ("apply", "clear_caches")))
        for step in steps
    ),
    *(
        f"{COMMIT}/gateway:CommitUpdate/replica:CommitUpdate/replica:apply/{rank}:rank.write"
        for rank in ("rank0", "rank1")
    ),
    f"{COMMIT}/gateway:CommitUpdate/embedded:CommitUpdate/embedded:apply/embedded:rank.write",
    *(f"{COMMIT}/gateway:ReleaseUpdate/{server}:ReleaseUpdate" for server in BOTH),
}


def test_one_trace_follows_an_update_to_every_rank_and_the_metrics_arrive(collector, monkeypatch):
    def environment(role):
        over_http = role == "rank1"
        return {
            "OMNICTL_TOKEN": TOKEN,
            "OTEL_SERVICE_NAME": role,
            "OTEL_EXPORTER_OTLP_ENDPOINT": collector.http_endpoint if over_http else collector.grpc_endpoint,
            "OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf" if over_http else "grpc",
            "OTEL_BSP_SCHEDULE_DELAY": "100",
            "OTEL_METRIC_EXPORT_INTERVAL": "300",
            "no_proxy": "127.0.0.1",
        }

    in_process(os.getpid)  # starts the fork server, which must not pass this token on to later tests
    monkeypatch.setenv("OMNICTL_TOKEN", TOKEN)
    with Site(environment) as site:
        assert site.update(7) is None
        root = eventually(
            lambda: next((span for span in collector.spans if span.name == "omnictl.update"), None), "traced"
        )
        eventually(lambda: dict(collector.paths(root)).keys() >= TREE, "a whole tree")
        spans = dict(collector.paths(root))
        at_replica = f"{COMMIT}/gateway:CommitUpdate/replica:CommitUpdate/replica:"
        pause = spans[f"{COMMIT}/gateway:DrainUpdate/replica:DrainUpdate/replica:pause"].message
        apply = spans[f"{at_replica}apply"].message
        assert pause.end_time_unix_nano >= apply.end_time_unix_nano
        assert spans[f"{at_replica}apply/rank1:rank.write"].attributes == {"omnictl.stage": 0, "omnictl.rank": 1}

        replica = site.address("replica")
        eventually(lambda: (it := collector.point("version", replica=replica)) and it.as_int == 7, "at version 7")
        size = eventually(lambda: collector.point("bytes", replica=replica, kind="weights"), "counted")
        assert size.as_int == len(SPECS) * 64 * 64 * 4
        assert eventually(lambda: collector.point("pause", replica=replica), "timed").count == 1
        eventually(lambda: (it := collector.point("ready", replica=replica)) and it.as_int == 1, "ready")

        with omnictl.connect(site.address("embedded")) as alone:
            with pytest.raises(omnictl.Error):
                alone.update_weights(omnictl.OnEngine(str(site.folder / "nothing")))
            alone.update_weights({name: torch.full(spec[0], 9.0) for name, spec in SPECS.items()}, version=9)
        assert eventually(lambda: collector.point("failures", reason="BAD_CHECKPOINT"), "counted").as_int == 1
        failed = eventually(lambda: [span for span in collector.spans if span.message.status.code == 2], "marked")
        assert "BAD_CHECKPOINT" in {span.attributes["error.type"] for span in failed}
        odd = site.address("embedded")
        eventually(lambda: (lag := collector.point("lag", replica=odd)) and lag.as_int == -2, "2 versions ahead")
        assert collector.point("lag", replica=replica).as_int == 0
    assert not [data for data in collector.received if TOKEN.encode() in data]


def run(script, **variables):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("OTEL_")} | variables
    command = [sys.executable, "-c", "import sys\nfrom omnictl import telemetry\n" + textwrap.dedent(script)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done


USE = """
with telemetry.span("update", version=1):
    telemetry.record("bytes", 1, "replica")
    print(repr(telemetry.carried()), [name for name in ("opentelemetry", "torch", "grpc") if sys.modules.get(name)])
"""


def test_nothing_is_imported_or_sent_unless_it_is_asked_for(collector):
    assert run(USE).stdout == "'' []\n"
    assert run(USE, OTEL_EXPORTER_OTLP_ENDPOINT=collector.grpc_endpoint, OTEL_SDK_DISABLED="true").stdout == "'' []\n"


def test_without_the_extra_it_says_what_to_install_and_goes_on(collector):
    done = run("sys.modules['opentelemetry'] = None" + USE, OTEL_EXPORTER_OTLP_ENDPOINT=collector.grpc_endpoint)
    assert done.stdout == "'' []\n"
    assert "`otel` extra" in done.stderr


def test_the_hosts_provider_gets_the_spans_under_its_own():
    done = run("""
        from opentelemetry import trace
        from opentelemetry.sdk.trace import TracerProvider, export
        from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

        with telemetry.span("before"):
            provider, exporter = TracerProvider(), InMemorySpanExporter()
        provider.add_span_processor(export.SimpleSpanProcessor(exporter))
        trace.set_tracer_provider(provider)
        with trace.get_tracer("trainer").start_as_current_span("step"), telemetry.span("update"):
            pass
        ours, hosts = exporter.get_finished_spans()
        print(ours.name, ours.parent.span_id == hosts.context.span_id)
    """)
    assert done.stdout == "omnictl.update True\n"
