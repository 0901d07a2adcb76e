"""A Ray cluster of two nodes and two jobs on it. test_fleets.py runs this where only loopback exists."""

import json
import os
import signal
import subprocess
import sys

import ray
from ray.cluster_utils import Cluster

import omnictl
from tests.system.gateway.site import LORA, Replica, assert_serves, eventually, lora, weights

FLEET = "ray://rollout"


class Rollout(Replica):
    def __init__(self):
        super().__init__(FLEET, peers=True, wait_for_gateway=True)

    def place(self):
        return ray.get_runtime_context().get_node_id(), os.getpid()


class Handle:
    """Calls an actor as `assert_serves` calls a replica."""

    def __init__(self, node):
        self._actor = ray.remote(num_cpus=0, resources={node: 1}, max_restarts=1, max_task_retries=1)(Rollout).remote()

    def __getattr__(self, method):
        return lambda *args: ray.get(getattr(self._actor, method).remote(*args), timeout=300)


def addresses(fleet):
    return {replica.address for replica in fleet.status().replicas}


def first_job(cluster):
    replicas = [Handle("head"), Handle("worker")]
    (one, _), (two, pid) = (replica.place() for replica in replicas)
    assert one != two
    with omnictl.connect(FLEET, timeout=120) as fleet:
        fleet.wait_ready()
        assert addresses(fleet) == {replica.where() for replica in replicas}
        fleet.update_weights(weights(1))
        fleet.add_lora("policy", lora(1), config=LORA)
        assert fleet.verify(weights(1)).ok
        for replica in replicas:
            assert_serves(replica, 1, weights(1), "policy", lora(1))
        yield "found"

        with omnictl.connect("ray://judges", timeout=120) as other:
            assert not addresses(other)
        subprocess.run([sys.executable, "-m", "tests.system.ray.jobs", cluster.address], check=True, timeout=300)
        for replica in replicas:
            assert_serves(replica, 1, weights(1))
        yield "apart"

        os.kill(pid, signal.SIGKILL)
        assert replicas[1].place()[1] != pid
        eventually(lambda: addresses(fleet) == {replica.where() for replica in replicas})
        fleet.wait_ready()
        assert_serves(replicas[1], 1, weights(1), "policy", lora(1))
        fleet.update_weights(weights(2))
        for replica in replicas:
            assert_serves(replica, 2, weights(2), "policy", lora(1))
        yield "restarted"

        replicas[0].close()
        eventually(lambda: addresses(fleet) == {replicas[1].where()})
        assert not fleet.update_weights(weights(3)).dropped
        assert_serves(replicas[1], 3, weights(3))
        yield "left"


def second_job():
    """With the same fleet name. Its replica lives in the driver, which spares an import of torch."""
    replica = Rollout()
    with omnictl.connect(FLEET, timeout=120) as fleet:
        assert addresses(fleet) == {replica.address}
        fleet.update_weights(weights(9))
        assert_serves(replica, 1, weights(9))


def main():
    cluster = Cluster()
    try:
        for node in ("head", "worker"):
            cluster.add_node(num_cpus=0, resources={node: 1}, object_store_memory=80 << 20, include_dashboard=False)
        ray.init(cluster.address)
        for step in first_job(cluster):
            print(json.dumps({"passed": step}), flush=True)
    finally:
        ray.shutdown()
        cluster.shutdown()


if __name__ == "__main__":
    if sys.argv[1:]:
        ray.init(sys.argv[1])
        second_job()
    else:
        main()
