"""What `omnictl launch` makes of a command line."""

import pkgutil

import pytest

import omnictl_vllm
from tests.conformance import refusal
from tests.engines.vllm import extension


def launched(*flags, env=None):
    return omnictl_vllm.launch(["vllm", "serve", "model", *flags], env or {})[0]


def last(argv, flag):
    return [value for word, value in zip(argv, argv[1:], strict=False) if word == flag][-1]  # noqa: RUF007


def test_another_program_is_not_ours():
    assert omnictl_vllm.launch(["vllm", "bench", "serve"], {}) is None
    assert omnictl_vllm.launch(["python", "-m", "sglang.launch_server"], {}) is None


@pytest.mark.parametrize("spelling", ["flag", "equals", "file"])
def test_a_users_extension_is_kept_beside_ours(spelling, tmp_path):
    name = "tests.engines.vllm.extension.Own"
    (tmp_path / "vllm.yaml").write_text(f"worker_extension_cls: {name}")
    flags = {
        "flag": ["--worker-extension-cls", name],
        "equals": [f"--worker_extension_cls={name}"],
        "file": ["--config", str(tmp_path / "vllm.yaml")],
    }
    module, _, attribute = last(launched(*flags[spelling]), "--worker-extension-cls").rpartition(".")
    both = getattr(pkgutil.resolve_name(module), attribute)
    assert issubclass(both, extension.Own) and issubclass(both, omnictl_vllm.WorkerExtension)


def test_data_parallel_ranks_get_one_front_end_and_a_headless_node_none():
    assert last(launched("--data-parallel-size", "4"), "--api-server-count") == "1"
    headless = launched("--headless")
    assert "--worker-extension-cls" in headless and "--api-server-count" not in headless


@pytest.mark.parametrize(
    ("flags", "env", "reason", "word"),
    [
        (["--api-server-count", "2"], {}, "INVALID_ARGUMENT", "--api-server-count"),
        (["-asc", "2"], {}, "INVALID_ARGUMENT", "--api-server-count"),
        (["--config", "/nowhere.yaml"], {}, "INVALID_ARGUMENT", "/nowhere.yaml"),
        (["--grpc"], {}, "UNIMPLEMENTED", "--grpc"),
        ([], {"VLLM_USE_RUST_FRONTEND": "1"}, "UNIMPLEMENTED", "VLLM_USE_RUST_FRONTEND"),
    ],
)
def test_a_front_end_that_would_bypass_the_gate_is_refused(flags, env, reason, word):
    with refusal(reason, word):
        launched(*flags, env=env)


@pytest.mark.parametrize("flags", [["--enable-eplb"], ["--enable_elastic_ep", "-tp", "2"], ["--cpu-offload-gb=4"]])
def test_a_setting_that_rules_out_updates_is_refused_before_the_model_loads(flags):
    with refusal("UNIMPLEMENTED", flags[0].replace("_", "-").partition("=")[0], "leave it out"):
        launched(*flags)


def test_such_a_setting_passes_while_it_is_off(tmp_path):
    (tmp_path / "vllm.yaml").write_text("enable_eplb: false")
    assert "--middleware" in launched("--cpu-offload-gb", "0", "--config", str(tmp_path / "vllm.yaml"))
