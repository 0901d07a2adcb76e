"""Checkpoints as people have them give the same tensors, or a message that names the cause."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save, save_file

from omnictl.errors import Error
from omnictl.sources.checkpoint import read_checkpoint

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
        torch.testing.assert_close(checkpoint.tensors, expected, rtol=0, atol=0)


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


@pytest.mark.parametrize("layout", ["shards", "wrapped"])
def test_places_point_at_each_tensors_bytes(tmp_path, layout):
    with read_checkpoint(LAYOUTS[layout](tmp_path)) as checkpoint:
        assert checkpoint.places.keys() == WEIGHTS.keys()
        for name, (file, offset) in checkpoint.places.items():
            expected = WEIGHTS[name].reshape(-1).view(torch.uint8).numpy().tobytes()
            assert os.pread(checkpoint.files[file][0], len(expected), offset) == expected
        assert all(os.fstat(fd).st_size == size for fd, size in checkpoint.files)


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


def test_tensors_outlive_the_checkpoint_and_never_write_to_its_file(tmp_path):
    before = len(os.listdir("/dev/fd"))
    with read_checkpoint(write(tmp_path / "model.safetensors")) as checkpoint:
        kept = checkpoint.tensors["embed.weight"]
    assert torch.equal(kept.add_(1), OTHER["embed.weight"])
    del kept
    assert len(os.listdir("/dev/fd")) <= before
    assert_reads(tmp_path)


@pytest.mark.parametrize("change", [lambda path: os.truncate(path, 16), lambda path: path.write_bytes(save(OTHER))])
@pytest.mark.parametrize("name", ["model.safetensors", "model.bin"])
def test_a_file_changed_in_place_is_noticed(tmp_path, name, change):
    path = write(tmp_path / name)
    os.utime(path, (0, 0))
    with read_checkpoint(path) as checkpoint:
        checkpoint.check_unchanged()
        change(path)
        with pytest.raises(Error, match=name) as caught:
            checkpoint.check_unchanged()
    assert caught.value.reason == "SOURCE_CHANGED"


def test_a_file_replaced_whole_still_gives_the_old_tensors(tmp_path):
    path = write(tmp_path / "model.safetensors")
    with read_checkpoint(path) as checkpoint:
        os.replace(write(tmp_path / "next", OTHER), path)
        checkpoint.check_unchanged()
        torch.testing.assert_close(checkpoint.tensors, WEIGHTS)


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
        (["optimizer.pt"], "optimizer.pt"),
        ([], "empty"),
    ],
)
def test_a_folder_without_one_model_says_what_it_holds(tmp_path, files, cause):
    for name in files:
        write(tmp_path / name)
    assert cause in refusal(tmp_path)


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
    with read_checkpoint(path) as checkpoint:
        assert not checkpoint.places and not checkpoint.files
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
