"""Updates that do not block. An open request holds each one in its drain for as long as a test needs."""

import asyncio
import subprocess
import sys
import threading

import pytest
import torch
from safetensors.torch import save_file

from omnictl.owner import snapshot
from tests.conformance import refusal
from tests.helpers.marks import needs_threads_at_exit

FORMS = ["module", "mapping", "generator", "path"]
CONFIG = {"peft_type": "LORA", "r": 2, "lora_alpha": 2, "target_modules": ["0"]}


def model():
    return torch.nn.Sequential(torch.nn.Linear(8, 8)).requires_grad_(False)


class Request:
    def __init__(self, server, adapter=None):
        self._begun, self._end = threading.Event(), threading.Event()
        threading.Thread(target=self._run, args=(server, adapter), daemon=True).start()

    def _run(self, server, adapter):
        with server.step(adapter):
            self._begun.set()
            self._end.wait(120)

    def __enter__(self):
        assert self._begun.wait(120)

    def __exit__(self, *_):
        self._end.set()


def refilled(trainer):
    buffer = torch.empty(64)
    for name, tensor in trainer.state_dict().items():
        yield name, buffer[: tensor.numel()].view(tensor.shape).copy_(tensor)


def in_form(form, trainer, file):
    save_file(trainer.state_dict(), file)
    return {"module": trainer, "mapping": trainer.state_dict(), "generator": refilled(trainer), "path": file}[form]


@pytest.mark.parametrize("form", FORMS)
def test_the_source_may_change_once_the_call_has_returned(serve, form, tmp_path):
    engine, trainer, file = model(), model(), tmp_path / "model.safetensors"
    server, fleet = serve(engine)
    expected = trainer[0].weight.clone()
    with Request(server):
        pending = fleet.start_update(in_form(form, trainer, file), max_staging_bytes=64)
        assert pending.copied_bytes == {"cpu": 4 * (64 + 8)}
        trainer[0].weight.zero_()
        file.write_bytes(b"")
        with refusal("TIMEOUT", "still running"):
            pending.result(timeout=0.05)
        assert not pending.done()
    assert pending.result().version == 1
    assert torch.equal(engine[0].weight, expected)


def test_later_calls_wait_their_turn(serve):
    engine, trainers = model(), [model() for _ in range(3)]
    server, fleet = serve(engine)
    with Request(server):
        first = fleet.start_update(trainers[0])
        with refusal("TIMEOUT", "still running"):
            fleet.start_update(trainers[1], timeout=0.05)
    second = fleet.start_update(trainers[1])
    assert fleet.verify(trainers[1]).ok
    assert [first.result().version, second.result().version, fleet.update_weights(trainers[2]).version] == [1, 2, 3]
    fleet.start_update(trainers[0])
    fleet.close()
    assert torch.equal(engine[0].weight, trainers[0][0].weight)


def test_an_adapter_is_awaited_and_its_removal_comes_after_it(serve):
    engine, ones = model(), torch.ones(8)
    server, fleet = serve(engine)
    a, b = torch.randn(2, 8), torch.randn(8, 2)
    adapter = {"0.lora_A.weight": a.clone(), "0.lora_B.weight": b.clone()}

    async def add():
        pending = fleet.start_add_lora("policy", adapter, config=CONFIG)
        adapter["0.lora_A.weight"].zero_()
        return await pending

    assert asyncio.run(add()).version == 1
    base = engine(ones)
    with server.step("policy"):
        torch.testing.assert_close(engine(ones), base + b @ a @ ones)
    fleet.start_add_lora("policy", adapter, config=CONFIG)
    fleet.remove_lora("policy")
    assert not fleet.status().replicas[0].message.loras


def test_a_failure_is_logged_and_raised_and_the_engine_goes_on_serving(serve, caplog):
    engine, trainer = model(), model()
    server, fleet = serve(engine)
    before = engine[0].weight.clone()
    with refusal("INVALID_ARGUMENT", "not a tensor"):
        fleet.start_update({"0.weight": 1})
    trainer[0].bias[-1] = torch.nan
    pending = fleet.start_update(refilled(trainer), max_staging_bytes=64)
    with refusal("NOT_FINITE", "0.bias"):
        pending.result()
    assert "failed in the background" in caplog.text
    with server.step():
        assert torch.equal(engine[0].weight, before)
    assert fleet.start_update(model()).result().version == 1


def test_a_source_that_changes_while_it_is_copied_is_refused(serve, monkeypatch):
    trainer, copy = model(), snapshot._CopyAllocator.copy
    _, fleet = serve(model())

    def copy_and_step(room, tensor):
        copied = copy(room, tensor)
        trainer[0].bias.data += 1
        return copied

    monkeypatch.setattr(snapshot._CopyAllocator, "copy", copy_and_step)
    with refusal("SOURCE_CHANGED", "0.bias"):
        fleet.start_update(trainer)


@pytest.mark.parametrize("room", [0, 260], ids=["no room", "room for one tensor"])
@pytest.mark.parametrize("form", FORMS)
def test_a_source_that_does_not_fit_is_sent_before_the_call_returns(serve, form, room, tmp_path, monkeypatch):
    engine, trainer, file = model(), model(), tmp_path / "model.safetensors"
    _, fleet = serve(engine)
    monkeypatch.setattr(snapshot, "_spare", lambda device: room)
    pending = fleet.start_update(in_form(form, trainer, file), max_staging_bytes=64)
    assert pending.done() and pending.copied_bytes == {}
    assert pending.result().version == 1
    torch.testing.assert_close(engine.state_dict(), trainer.state_dict(), rtol=0, atol=0)

    trainer[0].bias[-1] = torch.nan
    pending = fleet.start_update(in_form(form, trainer, file), max_staging_bytes=64)
    with refusal("NOT_FINITE", "0.bias"):
        pending.result()
    assert form == "generator" or fleet.status().replicas[0].ready


@needs_threads_at_exit
def test_a_program_that_ends_lets_its_update_finish(serve):
    engine = torch.nn.Linear(2048, 2048, bias=False)
    server, _ = serve(engine)
    program = (
        f"import omnictl, torch; omnictl.connect({server.address!r}).start_update(dict(weight=torch.ones(2048, 2048)))"
    )
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)
    assert engine.weight.eq(1).all()
