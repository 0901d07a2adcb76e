"""Checkpoints as people have them give the same tensors, or a message that names the cause."""

import json
import os
import shutil
import threading
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import save, save_file

from omnictl.errors import Error
from omnictl.sources.adapter import read_adapter
from omnictl.sources.checkpoint import read_checkpoint
from omnictl.tensors.boxes import Box

WEIGHTS = {
    "embed.weight": torch.arange(12.0).view(4, 3),
    "layer.weight": torch.arange(6).view(2, 3).bfloat16(),
    "layer.steps": torch.tensor(7),
}
OTHER = {name: tensor + 1 for name, tensor in WEIGHTS.items()}
INDEX = "model.safetensors.index.json"
SHARD = "model-{:05}-of-00003.safetensors"


def write(path, tensors=WEIGHTS):
    path.parent.mkdir(parents=True, exist_ok=True)
    (torch.save if path.suffix in (".bin", ".pt") else save_file)(tensors, path)
    return path


def shard(folder, pattern=SHARD, index=INDEX):
    places = {name: pattern.format(number) for number, name in enumerate(WEIGHTS, 1)}
    for name, file in places.items():
        write(folder / file, {name: WEIGHTS[name]})
    (folder / index).write_text(json.dumps({"metadata": {}, "weight_map": places}, indent=2))
    return folder


def hub(folder):
    repository = folder / "hub/models--org--name"
    for revision, tensors in (("new", WEIGHTS), ("old", OTHER)):
        write(repository / "blobs" / revision, tensors)
        (repository / "snapshots" / revision).mkdir(parents=True)
        (repository / "snapshots" / revision / "model.safetensors").symlink_to(f"../../blobs/{revision}")
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("new\n")
    return repository


def pipeline(folder):
    parts = {"transformer": ["diffusers", "T"], "vae": ["diffusers", "V"], "scheduler": ["diffusers", "S"]}
    shard(
        folder / "transformer",
        "diffusion_pytorch_model-{:05}-of-00003.safetensors",
        "diffusion_pytorch_model.safetensors.index.json",
    )
    write(folder / "vae/diffusion_pytorch_model.fp16.safetensors", OTHER)
    write(folder / "unlisted/model.safetensors")
    write(folder / "all-in-one.safetensors")
    (folder / "vae/config.json").write_text("{}")
    (folder / "scheduler").mkdir()
    (folder / "model_index.json").write_text(json.dumps({"_class_name": "P", "safety_checker": [None, None], **parts}))
    return folder


def raw(path, header, data=b"", padding=0):
    text = (header if isinstance(header, str) else json.dumps(header)).encode()
    text += b" " * (-len(text) % 8 + padding)
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)
    return path


def assert_reads(path, expected=WEIGHTS, **options):
    with read_checkpoint(path, **options) as checkpoint:
        torch.testing.assert_close(copies(checkpoint), expected, rtol=0, atol=0)


def copies(checkpoint):
    return {name: tensor.clone() for name, tensor in checkpoint.tensors()}


def refusal(path, reason="BAD_CHECKPOINT", **options):
    with pytest.raises(Error) as caught:
        read_checkpoint(path, **options)
    assert caught.value.reason == reason
    return str(caught.value)


def trainer_output(folder):
    for name in ("optimizer.pt", "training_args.bin", "optimizer.safetensors", "checkpoint-5/model.safetensors"):
        write(folder / name, OTHER)
    (folder / "._model.safetensors").write_bytes(b"\0\5\26\7")
    return write(folder / "model.safetensors").parent


def stale_shards(folder):
    write(folder / "model-00001-of-00002.safetensors", OTHER)
    return shard(folder)


def stale_index(folder):
    for file in shard(folder).glob("model-*"):
        file.unlink()
    return write(folder / "model.safetensors").parent


def beside(folder, *others):
    for name in others:
        write(folder / name, OTHER)
    return write(folder / "model.safetensors").parent


def no_index(folder):
    (shard(folder) / INDEX).unlink()
    return folder


LAYOUTS = {
    "file": lambda folder: write(folder / "anything.safetensors"),
    "folder": lambda folder: write(folder / "a b [ü]/model.safetensors").parent,
    "another name": lambda folder: write(folder / "consolidated.safetensors").parent,
    "shards": shard,
    "index": lambda folder: shard(folder) / INDEX,
    "no index": no_index,
    "stale shards": stale_shards,
    "stale index": stale_index,
    "other formats beside": lambda folder: beside(folder, "pytorch_model.bin", "consolidated.safetensors"),
    "variant beside": lambda folder: beside(folder, "model.fp16.safetensors"),
    "variant alone": lambda f: shard(f, "model.fp16-{:05}-of-00003.safetensors", "model.safetensors.index.fp16.json"),
    "hub repository": hub,
    "hub snapshot": lambda folder: hub(folder) / "snapshots/new",
    "trainer output": trainer_output,
    "bin": lambda folder: write(folder / "pytorch_model.bin").parent,
    "bin shards": lambda f: shard(f, "pytorch_model-{:05}-of-00003.bin", "pytorch_model.bin.index.json"),
    "nested pt": lambda folder: write(folder / "last.pt", {"model": WEIGHTS, "step": 3}),
    "wrapped": lambda f: write(f / "w.safetensors", {f"module._orig_mod.{n}": t for n, t in WEIGHTS.items()}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_tensors(tmp_path, layout):
    path = LAYOUTS[layout](tmp_path)
    assert_reads(path)
    assert_reads(str(path), roots=[tmp_path])


@pytest.mark.parametrize(
    ("shape", "origin", "extent"),
    [
        ((), (), ()),
        ((6, 4), (2, 0), (3, 4)),
        ((700, 1000), (5, 500), (690, 250)),
        ((3, 600, 500), (1, 100, 7), (2, 300, 11)),
        ((3, 4, 5), (2, 1, 0), (1, 2, 5)),
    ],
)
def test_any_box_of_a_tensor_is_read_exactly(tmp_path, shape, origin, extent):
    tensor, box = torch.randn(shape), Box(origin, extent)
    into = torch.empty(extent)
    with read_checkpoint(write(tmp_path / "model.safetensors", {"module.a": tensor})) as checkpoint:
        checkpoint.read_box("a", box, into.view(-1).view(torch.uint8).numpy())
    assert torch.equal(into, tensor[box.slices()])


@pytest.mark.parametrize("zipped", [True, False])
def test_a_pickles_views_are_read_exactly(tmp_path, zipped):
    whole = torch.randn(6, 4)
    views = {"whole": whole, "rows": whole[2:4], "transposed": whole.T, "columns": whole[:, 1:3]}
    torch.save(views, tmp_path / "model.bin", _use_new_zipfile_serialization=zipped)
    assert_reads(tmp_path, views)


def test_a_tilde_means_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    shard(tmp_path / "run")
    assert_reads("~/run/", roots=["~"])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le"])
def test_an_index_saved_on_windows_reads_the_same(tmp_path, encoding):
    index = shard(tmp_path, "shards/" + SHARD) / INDEX
    index.write_bytes(index.read_text().replace("shards/", r".\\shards\\").replace("\n", "\r\n").encode(encoding))
    assert_reads(tmp_path)


def test_a_pipeline_is_prefixed_unless_a_component_is_named(tmp_path):
    pipeline(tmp_path)
    both = {f"{part}.{n}": t for part, held in (("transformer", WEIGHTS), ("vae", OTHER)) for n, t in held.items()}
    assert_reads(tmp_path, both)
    assert_reads(tmp_path, OTHER, component="vae")
    assert_reads(tmp_path / "transformer", component="transformer")
    assert "transformer, vae" in refusal(tmp_path, component="unet")
    (tmp_path / "vae/diffusion_pytorch_model.fp16.safetensors").unlink()
    assert "vae holds no weights" in refusal(tmp_path)
    assert_reads(tmp_path, component="transformer")


@pytest.mark.parametrize("padding", [0, 1])
def test_odd_types_and_shapes_are_exact_at_any_alignment(tmp_path, padding):
    tensors = {
        "bool": torch.tensor([True]),
        "bf16": torch.randn(5).bfloat16(),
        "fp32": torch.randn(2),
        "fp8": torch.randn(3).to(torch.float8_e4m3fn),
        "scalar": torch.tensor(2**40),
        "empty": torch.empty(0, 4),
    }
    data = save(tensors)
    end = 8 + int.from_bytes(data[:8], "little")
    assert_reads(raw(tmp_path / "odd.safetensors", data[8:end].decode(), data[end:], padding), tensors)


def test_a_checkpoint_is_never_mapped_and_leaves_no_descriptor(tmp_path):
    before = len(os.listdir("/dev/fd"))
    for name in ("model.safetensors", "model.bin"):
        with read_checkpoint(write(tmp_path / name)) as checkpoint:
            for _ in checkpoint.tensors():
                assert str(tmp_path) not in Path("/proc/self/maps").read_text()
    assert len(os.listdir("/dev/fd")) <= before


CHANGES = {
    "truncated": lambda path: os.truncate(path, 16),
    "rewritten": lambda path: path.write_bytes(save(OTHER)),
    "replaced": lambda path: os.replace(write(path.with_name("next"), OTHER), path),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("name", ["model.safetensors", "model.bin"])
def test_a_file_that_is_overwritten_while_it_is_read_is_refused(tmp_path, name, change):
    path = write(tmp_path / name)
    os.utime(path, (0, 0))
    with read_checkpoint(path) as checkpoint:
        tensors = checkpoint.tensors()
        next(tensors)
        CHANGES[change](path)
        with pytest.raises(Error, match=name) as caught:
            list(tensors)
    assert caught.value.reason == "SOURCE_CHANGED"


def test_a_file_that_is_replaced_after_its_first_reading_gives_the_same_tensors_again(tmp_path):
    path = write(tmp_path / "model.safetensors")
    with read_checkpoint(path) as checkpoint:
        copies(checkpoint)
        CHANGES["replaced"](path)
        torch.testing.assert_close(copies(checkpoint), WEIGHTS)


def save_shard_again(folder, number):
    name = list(OTHER)[number - 1]
    time.sleep(0.03)
    os.replace(write(folder / "next", {name: OTHER[name]}), folder / SHARD.format(number))


def test_a_save_that_has_replaced_only_its_first_shards_is_refused(tmp_path):
    save_shard_again(shard(tmp_path), 1)
    assert "two saves" in refusal(tmp_path, "SOURCE_CHANGED")
    save_shard_again(tmp_path, 2)
    assert "two saves" in refusal(tmp_path, "SOURCE_CHANGED")
    save_shard_again(tmp_path, 3)
    assert_reads(tmp_path, OTHER)


@pytest.mark.parametrize("layout", [shard, no_index])
def test_a_folder_in_which_only_some_shards_changed_since_it_was_last_read_is_refused(tmp_path, layout):
    assert_reads(layout(tmp_path))
    save_shard_again(tmp_path, 3)
    assert "two saves" in refusal(tmp_path, "SOURCE_CHANGED")
    for file in sorted(tmp_path.iterdir()):
        file.touch()
    assert_reads(tmp_path, {**WEIGHTS, "layer.steps": OTHER["layer.steps"]})


def test_shards_that_are_being_renamed_in_any_order_are_refused(tmp_path):
    save_shard_again(shard(tmp_path), 3)
    rest = threading.Timer(0.1, save_shard_again, (tmp_path, 1))
    rest.start()
    refusal(tmp_path, "SOURCE_CHANGED")
    rest.join()


DAMAGE = {
    "missing: model-00002": lambda folder: (folder / SHARD.format(2)).unlink(),
    "truncated": lambda folder: os.truncate(folder / SHARD.format(1), os.path.getsize(folder / SHARD.format(1)) - 1),
    "has 20 bytes": lambda folder: os.truncate(folder / SHARD.format(1), 20),
    "has 0 bytes": lambda folder: os.truncate(folder / SHARD.format(1), 0),
    "git lfs pull": lambda folder: (folder / SHARD.format(3)).write_text("version https://git-lfs.github.com/spec/v1"),
    "web page": lambda folder: (folder / SHARD.format(3)).write_text("<!doctype html><title>404</title>"),
    "torch.save": lambda folder: torch.save(WEIGHTS, folder / SHARD.format(3)),
    "is in both": lambda folder: write(folder / SHARD.format(2)),
    "lacks layer.weight": lambda folder: write(folder / SHARD.format(2), {"other": torch.ones(1)}),
    "not valid JSON": lambda folder: os.truncate(folder / INDEX, 30),
    "no weight_map": lambda folder: (folder / INDEX).write_text("{}"),
    "no file name for a": lambda folder: (folder / INDEX).write_text('{"weight_map": {"a": 1}}'),
    "gives a twice": lambda folder: (folder / INDEX).write_text('{"weight_map": {"a": "x", "a": "y"}}'),
    "one is stale": lambda folder: write(folder / "model.safetensors"),
    "only 2 of 3": lambda folder: [(folder / name).unlink() for name in (INDEX, SHARD.format(1))],
    "several saves": lambda folder: (stale_shards(folder) / INDEX).unlink(),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_damaged_checkpoint_is_refused_with_the_cause(tmp_path, cause):
    DAMAGE[cause](shard(tmp_path))
    assert cause in refusal(tmp_path)


def entry(shape=(2,), offsets=(0, 8), dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


@pytest.mark.parametrize(
    ("header", "cause"),
    [
        ({"a": entry(shape=[3])}, "takes 12"),
        ({"a": entry(shape=[-1, -2])}, "no valid"),
        ({"a": entry(shape=[2.0])}, "no valid"),
        ({"a": entry(), "b": entry(shape=[0, 2**61, 2**61], offsets=[8, 8])}, "no valid"),
        ({"a": entry(dtype=["F32"])}, "no valid"),
        ({"a": None}, "no valid"),
        ({"a": entry(dtype="F7")}, "F7"),
        ({"a": entry(), "b": entry()}, "overlaps"),
        ({"a": entry(offsets=[8, 16])}, "gap"),
        ({"a": entry([2**38], [0, 2**40])}, "truncated"),
        ({"a": entry([1], [0, 4])}, "4 bytes follow"),
        ('{"a": ' + "[" * 100_000, "not valid JSON"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 30 else "",
)
def test_a_lying_header_is_refused(tmp_path, header, cause):
    assert cause in refusal(raw(tmp_path / "model.safetensors", header, bytes(8)))


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (["checkpoint-900/model.safetensors", "checkpoint-1000/model.safetensors"], "checkpoint-1000"),
        (["adapter_model.safetensors"], "add_lora"),
        (["model_world_size_2_rank_0.pt"], "per-rank"),
        (["model.fp16.safetensors", "model.bf16.safetensors"], ".bf16, .fp16"),
        (["model/shard-00001-model-00001-of-00001.safetensors"], "/model"),
        ([f"shard-0000{rank}-model-00001-of-00001.safetensors" for rank in (1, 2)], "merge them"),
        (["a_rank_0.pt", "consolidated/model.safetensors"], "/consolidated"),
        (["optimizer.pt"], "optimizer.pt"),
        ([], "empty"),
    ],
)
def test_a_folder_without_one_model_says_what_it_holds(tmp_path, files, cause):
    for name in files:
        write(tmp_path / name)
    assert cause in refusal(tmp_path)


def test_an_engine_never_lists_a_folder_to_its_caller(tmp_path):
    (tmp_path / "secret-plans.txt").touch()
    (tmp_path / "link").symlink_to("secret-target")
    for path in (tmp_path, tmp_path / "link"):
        assert "secret" in refusal(path) and "secret" not in refusal(path, on_engine=True)
    for name in ("secret-1", "secret-2"):
        write(tmp_path / f"{name}.safetensors")
    with pytest.raises(Error) as caught:
        read_adapter(tmp_path, on_engine=True)
    assert "secret" not in str(caught.value)


def test_an_adapters_file_is_not_taken_for_weights(tmp_path):
    path = write(tmp_path / "adapter_model.safetensors", {"base_model.model.q.lora_A.weight": torch.ones(1, 1)})
    assert "add_lora" in refusal(path)


def test_a_hub_cache_with_no_current_snapshot_or_a_lost_blob_says_so(tmp_path):
    repository = hub(tmp_path)
    (repository / "blobs/new").unlink()
    assert "links to ../../blobs/new" in refusal(repository)
    (repository / "refs/main").unlink()
    assert "new, old" in refusal(repository)


@pytest.mark.parametrize("path", ["no/such/folder", "", "a\0b", "x" * 5000], ids=lambda path: repr(path[:16]))
def test_a_path_to_nothing_is_refused(path):
    assert refusal(path)


@pytest.mark.parametrize("name", ["model.safetensors", INDEX, "pytorch_model.bin"])
def test_a_pipe_or_a_device_is_refused_and_not_waited_for(tmp_path, name):
    os.mkfifo(tmp_path / name)
    assert "not a regular file" in refusal(tmp_path)
    assert "not a regular file" in refusal(os.devnull)


def test_engines_read_no_pickles_and_clients_run_none(tmp_path):
    path = write(tmp_path / "pytorch_model.bin")
    assert "safetensors" in refusal(tmp_path, on_engine=True)
    assert "weights-only" in refusal(write(path, {"a": Path("an object")}))
    assert "not tensors: state" in refusal(write(path, {"state": {}, "param_groups": []}))
    os.truncate(write(path), 100)
    assert "truncated" in refusal(path)


def test_nothing_outside_the_roots_is_read(tmp_path):
    root, outside = shard(tmp_path / "root"), write(tmp_path / "root-2/model.safetensors")
    (root / "link.safetensors").symlink_to(outside)
    (root / "folder").symlink_to(outside.parent)
    (root / INDEX).write_text(json.dumps({"weight_map": {"embed.weight": "../root-2/model.safetensors"}}))
    for path in (outside, tmp_path / "absent", root / "..", root / "link.safetensors", root / "folder", root):
        assert str(root) in refusal(path, "PATH_NOT_ALLOWED", roots=[root])
    assert_reads(root / "link.safetensors", roots=[root, outside.parent])


def test_a_snapshot_as_root_reaches_its_blobs_and_nothing_else(tmp_path):
    snapshot = hub(tmp_path) / "snapshots/new"
    assert_reads(snapshot, roots=[snapshot])
    refusal(snapshot.with_name("old"), "PATH_NOT_ALLOWED", roots=[snapshot])
    (snapshot / "other.safetensors").symlink_to(shutil.copy(snapshot / "model.safetensors", tmp_path))
    refusal(snapshot / "other.safetensors", "PATH_NOT_ALLOWED", roots=[snapshot])
