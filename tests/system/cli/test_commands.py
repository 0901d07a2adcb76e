"""Each client command, judged by what the engine answers afterwards."""

import json

import pytest
import torch
from safetensors.torch import save_file

from omnictl.cli.arguments import byte_count
from tests.system.cli.policy import CONFIG, Policy, output, save_adapter, save_checkpoint


def test_push_reaches_every_address_and_verify_agrees(start, run, tmp_path):
    engines = start(), start(), start()
    to = "--to", f"{engines[0].address}, {engines[1].address}", "--to", engines[2].address
    new, other = save_checkpoint(tmp_path / "new", 1), save_checkpoint(tmp_path / "other", 2)
    pushed = run("push", new, *to).out
    assert pushed.startswith("version 1: 2 tensors, 128 B") and pushed.endswith("on 3 replicas\n")
    assert [engine.answer() for engine in engines] == [output(1)] * 3
    assert run("verify", new, *to).out == f"the engines hold the weights of {new}\n"
    assert "2 tensors mismatched: first.weight, second.weight" in run("verify", other, *to, status=1).out
    assert run("verify", other, *to, "--json", status=1).json["mismatched"] == ["first.weight", "second.weight"]


def test_push_on_engine_is_read_by_the_engine_under_its_roots(start, run, refused, tmp_path):
    inside, outside = save_checkpoint(tmp_path / "inside", 1), save_checkpoint(tmp_path / "outside", 2)
    engine = start(roots=[inside])
    run("push", inside, "--on-engine", "--to", engine.address)
    refused("PATH_NOT_ALLOWED", "push", outside, "--on-engine", "--to", engine.address)
    assert engine.answer() == output(1)


def test_push_passes_on_versions_and_ids(engine, run, refused, tmp_path):
    one, two = save_checkpoint(tmp_path / "one", 1), save_checkpoint(tmp_path / "two", 2)
    for _ in range(2):
        report = run("push", one, "--version", 7, "--update-id", "seven", "--json").json
        assert (report["version"], report["update_id"], report["tensors"]) == (7, "seven", 2)
    assert "rewind" in refused("STALE_VERSION", "push", two, "--version", 3)
    assert run("push", two, "--version", 3, "--rewind", "--max-staging-bytes", "64B", "--json").json["version"] == 3
    assert engine.answer() == output(2)


def test_push_takes_part_of_a_model_only_when_told(engine, run, refused, tmp_path):
    part = save_checkpoint(tmp_path / "part", 1, only="first")
    assert "partial" in refused("MISSING_TENSOR", "push", part)
    run("push", part, "--partial")
    assert engine.answer() == [1, 0]


def test_push_with_min_replicas_names_the_one_that_it_dropped(engine, start, run, refused, tmp_path):
    gone = start()
    gone.server.close()
    words = "push", save_checkpoint(tmp_path / "new", 1), "--to", f"{engine.address},{gone.address}"
    assert gone.address in refused("UNREACHABLE", *words)
    assert engine.answer() == output(0)
    assert [row[2] for row in run("status", *words[2:]).rows[:2]] == ["serving", "unreachable"]
    assert gone.address in run(*words, "--min-replicas", 1).out.partition("dropped")[2]
    assert engine.answer() == output(1)


def test_rollback_returns_to_what_was_kept(engine, run, tmp_path):
    run("push", save_checkpoint(tmp_path / "one", 1))
    run("push", save_checkpoint(tmp_path / "two", 2), "--keep-previous")
    assert run("rollback").out.startswith("version 3: ")
    assert engine.answer() == output(1)


def test_adapters_are_added_listed_and_removed(engine, run, refused, tmp_path):
    folder, bare = save_adapter(tmp_path / "folder"), save_adapter(tmp_path / "bare", config=False)
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    assert run("lora", "list").out == "no adapters\n"
    assert run("lora", "add", "one", folder).out.startswith("one, version 1: ")
    run("lora", "add", "one", folder, "--on-engine")
    run("lora", "add", "two", bare / "adapter_model.safetensors", "--config", tmp_path / "config.json")
    assert engine.answer("one") == engine.answer("two") == output(0, adapted=True)
    assert run("lora", "list").rows == [
        [engine.address, "one", "2", "-", str(folder)],
        [engine.address, "two", "1", "-", "-"],
    ]
    assert [lora["name"] for lora in run("lora", "remove", "one", "--json").json["loras"]] == ["two"]
    refused("UNKNOWN_ADAPTER", "lora", "remove", "one")


def test_status_is_a_table_or_json(engine, run, tmp_path):
    run("push", save_checkpoint(tmp_path / "new", 1), "--version", 12)
    run("lora", "add", "policy", save_adapter(tmp_path / "adapter"))
    assert run("status", "--wait").rows == [[engine.address, "embedded", "serving", "12", "1/1", "policy", "Policy"]]
    assert run("status", "--workers").rows[-1][:4] == [engine.address, "0", "0", "yes"]
    [replica] = run("status", "--json").json["replicas"]
    assert (replica["address"], replica["version"], replica["state"]) == (engine.address, 12, "serving")
    assert (replica["paused"], replica["doubtful"], replica["loras"][0]["name"]) == (False, [], "policy")


def test_pause_lasts_until_resume(engine, run):
    assert run("pause", "--in-flight", "keep").rows[0][2] == "paused"
    assert run("resume").rows[0][2] == "serving"
    assert engine.answer() == output(0)


def test_the_colocated_cycle(engine, run, refused, tmp_path):
    new = save_checkpoint(tmp_path / "new", 1)
    assert run("sleep", "--level", 2).rows[0][2] == "asleep"
    assert "wake" in refused("ASLEEP", "push", new)
    assert run("wake", "--tag", "weights", "--json").json["replicas"][0]["asleep"] == ["kv_cache"]
    woken = run("wake")
    assert woken.rows[0][2] == "not-ready" and "first.weight" in woken.out
    assert "timed out waiting" in run("status", "--wait", "--timeout", 0.3, status=1).err
    run("push", new)
    assert engine.answer() == output(1)


def test_call_reads_json_or_text_and_shows_each_rank(engine, run):
    [result] = run("call", "echo", 1, "two words", "-k", "list=[4]", '"3"', "--rank", 0, "--json").json["results"]
    value = [[1, "two words", "3"], {"list": [4]}]
    assert result == {"replica": engine.address, "stage": 0, "rank": 0, "value": value, "error": None}
    assert run("call", "answer").rows == [[engine.address, "0", "0", "[0.0,", "0.0]"]]
    assert run("call", "blob", "--json").json["results"][0]["value"] == {"base64": "AP8="}


def test_a_call_that_fails_on_a_rank_exits_with_1(engine, run, refused):
    outcome = run("call", "fail", "--json", status=1)
    assert outcome.json["results"][0]["error"]["reason"] == "METHOD_FAILED"
    assert engine.address in outcome.err and "as asked" in outcome.err
    assert "echo" in refused("UNKNOWN_METHOD", "call", "state_dict")


@pytest.mark.parametrize(("text", "count"), [("4096", 4096), ("512MiB", 512 << 20), ("1.5 GB", 15 * 10**8)])
def test_sizes_have_decimal_and_binary_units(text, count):
    assert byte_count(text) == count


def test_history_lists_updates_and_refusals_one_to_a_line(engine, run, refused, tmp_path):
    assert run("history").out == "no updates\n"
    new = save_checkpoint(tmp_path / "new", 1)
    run("push", new, "--update-id", "two\nlines", "--version", 5)
    run("lora", "add", "policy", save_adapter(tmp_path / "adapter"), "--version", 9, "--grace", 1)
    refused("STALE_VERSION", "push", new, "--version", 2)
    pushed, added, stale = run("history").rows
    assert pushed[2:6] == ["'two\\nlines'", "weights", "-", "5"] and pushed[-1] == "applied"
    assert added[3:6] == ["adapter", "policy", "9"] and "STALE_VERSION:" in stale
    listed = run("history", "--json").json["updates"]
    assert [(entry["version"], entry["replicas"]) for entry in listed] == [
        (version, [engine.address]) for version in (5, 9, None)
    ]


def test_the_status_of_a_large_fleet_lists_only_the_odd_ones(start, run, tmp_path):
    *usual, paused = [start().address for _ in range(9)]
    run("push", save_checkpoint(tmp_path / "new", 1), "--to", ",".join([*usual, paused]))
    run("pause", "--to", paused)
    gone = f"unix:{tmp_path}/gone"
    everyone = ",".join([*usual, paused, gone])
    counts, most, _, *odd, why = run("status", "--to", everyone).out.splitlines()
    assert counts == "10 replicas: 8 serving, 1 paused, 1 unreachable"
    assert most == "8 serving at version 1: Policy on embedded"
    assert [line.split()[0] for line in odd] == [paused, gone] and why.startswith(f"{gone}: unreachable")
    assert len(run("status", "--all", "--to", everyone).rows) == 11


def test_ignore_and_grace_reach_the_update(engine, run, refused, tmp_path):
    path = tmp_path / "with_value_head.safetensors"
    save_file(Policy(1).state_dict() | {"v_head.weight": torch.ones(1, 4)}, path)
    refused("UNKNOWN_TENSOR", "push", path)
    run("push", path, "--ignore", "v_head.*", "--in-flight", "abort", "--grace", 5, "--keep-previous")
    run("verify", path, "--ignore", "v_head.*")
    assert engine.answer() == output(1)
    for words in (["push", path], ["rollback"], ["lora", "add", "policy", save_adapter(tmp_path / "adapter")]):
        assert "grace" in refused("INVALID_ARGUMENT", *words, "--grace", -1)
