"""Tiny replicas and a gateway in this process, and what they must answer."""

import contextlib
import json
import threading
import time

import torch
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from safetensors.torch import save_file

import omnictl
from omnictl.gateway.server import Gateway
from omnictl.rpc.channel import Channel
from omnictl.settings import Settings
from tests.conformance.base import in_background, refusal

PATIENCE = 60
INPUT = torch.tensor([1.0, -2.0, 0.5, 3.0])
LORA = {"peft_type": "LORA", "r": 2, "lora_alpha": 4, "target_modules": ["head"]}


class Policy(torch.nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        self.body, self.head = torch.nn.Linear(4, 6), torch.nn.Linear(6, 3)
        self.load_state_dict(weights(seed))

    def forward(self, values):
        return self.head(self.body(values))


def _random(seed, shapes):
    generator = torch.Generator().manual_seed(seed)
    return {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}


def weights(seed):
    return _random(seed, {"body.weight": (6, 4), "body.bias": (6,), "head.weight": (3, 6), "head.bias": (3,)})


def head(seed):
    return {name: tensor for name, tensor in weights(seed).items() if name.startswith("head.")}


def lora(seed):
    return _random(seed, {"head.lora_A.weight": (2, 6), "head.lora_B.weight": (3, 2)})


def saved(folder, tensors):
    """Writes weights or an adapter, over whatever is there."""
    folder.mkdir(exist_ok=True)
    adapter = "head.lora_A.weight" in tensors
    save_file(tensors, folder / ("adapter_model.safetensors" if adapter else "model.safetensors"))
    if adapter:
        (folder / "adapter_config.json").write_text(json.dumps(LORA))
    return omnictl.OnEngine(str(folder))


def expected(tensors, adapter=None):
    change = 2 * adapter["head.lora_B.weight"] @ adapter["head.lora_A.weight"] if adapter else 0
    hidden = tensors["body.weight"] @ INPUT + tensors["body.bias"]
    return ((tensors["head.weight"] + change) @ hidden + tensors["head.bias"]).tolist()


class Replica:
    def __init__(self, listen="127.0.0.1:0", peers=False, **settings):
        """Without `peers`, one that is behind stays so for a test to look at."""
        self._policy = Policy()
        self._server = omnictl.serve(self._policy, listen=listen, peers=peers, **settings)
        self.address = self._server.address

    def where(self):
        return self.address

    def answer(self, adapter=None):
        with self._server.step(adapter) as version, torch.no_grad():
            return version, self._policy(INPUT).tolist()

    @contextlib.contextmanager
    def busy(self, adapter=None, *, in_one_step=False):
        """Keeps a request open on another thread. Yields a future of its outcome, which an abort settles early."""
        admitted, over = threading.Event(), threading.Event()

        def request():
            with self._server.step(adapter) if in_one_step else self._server.request(adapter):
                admitted.set()
                while not over.wait(0.02):
                    with self._server.step():
                        pass

        outcome = in_background(request)
        assert admitted.wait(PATIENCE)
        try:
            yield outcome
        finally:
            over.set()
            outcome.exception(PATIENCE)

    def close(self):
        self._server.close()


class Site(contextlib.ExitStack):
    def replica(self, listen="127.0.0.1:0", **settings):
        replica = Replica(listen, **settings)
        self.callback(replica.close)
        return replica

    def restart(self, replica, **settings):
        replica.close()
        return self.replica(replica.address, **{"wait_for_gateway": True} | settings)

    def gateway(self, *targets, listen="127.0.0.1:0", **settings):
        addresses = [target if isinstance(target, str) else target.where() for target in targets]
        return self.enter_context(Gateway(addresses, Settings(listen=listen, **settings)))

    def connect(self, *servers, **options):
        addresses = [server if isinstance(server, str) else server.address for server in servers]
        return self.enter_context(omnictl.connect(*addresses, timeout=PATIENCE, **options))

    def channel(self, address):
        return self.enter_context(contextlib.closing(Channel(address)))

    def fleet(self, size=2, **settings):
        replicas = [self.replica(**settings) for _ in range(size)]
        return replicas, self.connect(self.gateway(*replicas))


def eventually(look):
    """The first true value."""
    end = time.monotonic() + PATIENCE
    while not (value := look()):
        assert time.monotonic() < end, f"not so after {PATIENCE} s"
        time.sleep(0.05)
    return value


def status_of(fleet, address):
    return next(replica for replica in fleet.status().replicas if replica.address == address)


def waits_for(fleet, address, words):
    """The replica's status, once it is not ready for a reason that has `words` in it."""
    return eventually(lambda: (it := status_of(fleet, address)) and words in it.not_ready and it)


def healthy(address, aspect=""):
    with contextlib.closing(Channel(address)) as channel:
        reply = channel.call("Check", HealthCheckRequest(service=aspect), PATIENCE)
    return reply.status == HealthCheckResponse.SERVING


def states(fleet):
    return [(replica.state, replica.version) for replica in fleet.status().replicas]


def assert_kept_out(replica):
    assert not healthy(replica.address) and healthy(replica.address, "liveness")
    with refusal("NOT_READY"):
        replica.answer()


def assert_serves(replica, version, tensors, name=None, adapter=None):
    served, values = replica.answer(name)
    assert served == version
    torch.testing.assert_close(values, expected(tensors, adapter), rtol=1e-4, atol=1e-4)
