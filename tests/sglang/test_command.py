"""What `omnictl launch` makes of SGLang's command line."""

import pytest

from omnictl_sglang import launch
from tests.conformance import refusal


@pytest.mark.parametrize(
    ("flags", "env", "word"), [(["--encoder-only"], {}, "--encoder-only"), ([], {"SGLANG_RUST_SERVER": "1"}, "RUST")]
)
def test_a_server_that_would_bypass_the_gate_is_refused(flags, env, word):
    with refusal("UNIMPLEMENTED", word):
        launch(["sglang", "serve", "model", *flags], env)


def test_the_plugin_joins_a_users_list_and_other_commands_are_left_alone():
    _, env = launch(["python3", "-m", "sglang.launch_server"], {"SGLANG_PLUGINS": "theirs"})
    assert env["SGLANG_PLUGINS"] == "theirs,omnictl"
    assert launch(["vllm", "serve", "model"], {}) is None
