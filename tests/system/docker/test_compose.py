"""The compose file's own commands, each on a host of its own that has the service's name.

The hosts are network namespaces, and an OTLP receiver stands in Jaeger's place.
"""

import contextlib
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

from tests.models import checkpoint
from tests.system.docker.compose import DOCKER, services
from tests.system.network.hosts import network

PATIENCE = 480
RECEIVER = """
from concurrent.futures import ThreadPoolExecutor
import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as pb, trace_service_pb2_grpc as rpc

class Receiver(rpc.TraceServiceServicer):
    def Export(self, request, context):
        for batch in request.resource_spans:
            [name] = [key.value.string_value for key in batch.resource.attributes if key.key == "service.name"]
            for span in (span for scope in batch.scope_spans for span in scope.spans):
                print(span.trace_id.hex(), name, flush=True)
        return pb.ExportTraceServiceResponse()

server = grpc.server(ThreadPoolExecutor(1))
rpc.add_TraceServiceServicer_to_server(Receiver(), server)
server.add_insecure_port("0.0.0.0:4317")
server.start()
server.wait_for_termination()
"""
NAMED = 'mount --bind hosts /etc/hosts; hostname "$0"; exec "$@"'


def traces(log):
    """The services that each trace passed through."""
    found = {}
    for words in map(str.split, log.read_text().splitlines()):
        if len(words) == 2:
            found.setdefault(words[0], set()).add(words[1])
    return list(found.values())


def test_the_trainer_updates_both_replicas_through_the_gateway(tmp_path):
    config = services(MODEL=str(checkpoint("llama", "a")))
    config["jaeger"]["command"] = ["python3", "-c", RECEIVER]
    shutil.copy(DOCKER / "trainer.py", tmp_path)
    base = {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "HOME": str(tmp_path),
        "HF_HUB_OFFLINE": "1",
        "OMP_NUM_THREADS": "1",
    }
    with network(len(config)) as made, contextlib.ExitStack() as stack:
        hosts = dict(zip(config, made, strict=True))
        names = [f"{host.ipv4} {name}\n" for name, host in hosts.items()]
        (tmp_path / "hosts").write_text("".join(["127.0.0.1 localhost\n", *names]))
        running = {}
        for name, service in config.items():
            inside = ["unshare", "--uts", "--mount", "sh", "-ec", NAMED, name, *service["command"]]
            log = stack.enter_context((tmp_path / f"{name}.log").open("w"))
            env = base | service.get("environment", {})
            process = subprocess.Popen(hosts[name].command(*inside), cwd=tmp_path, env=env, stdout=log, stderr=log)
            running[name] = stack.enter_context(process)
            stack.callback(process.kill)

        def logs():
            return "\n".join(f"--- {name}\n{(tmp_path / f'{name}.log').read_text()[-3000:]}" for name in config)

        def wait_for(condition):
            while not condition():
                assert time.monotonic() < end, logs()
                assert all(process.poll() is None for name, process in running.items() if name != "trainer"), logs()
                time.sleep(0.2)

        end = time.monotonic() + PATIENCE
        wait_for(lambda: running["trainer"].poll() is not None)
        said = (tmp_path / "trainer.log").read_text()
        assert running["trainer"].returncode == 0, logs()
        assert "version 3 by gloo" in said and "the replicas have the trainer's weights" in said
        wait_for(lambda: {"trainer", "gateway", "replica"} in traces(tmp_path / "jaeger.log"))
        running["gateway"].terminate()
        assert running["gateway"].wait(60) == 0
