"""Qwen3-Omni's talker cannot generate on a CPU, so this asks the function through which it reads token embeddings."""

import torch

from omnictl_sglang.omni.talker import ThinkerEmbeddings
from tests.engines.sglang_omni import qwen


def test_the_talker_reads_the_thinkers_updated_embeddings(monkeypatch):
    from sglang_omni.models.qwen3_omni.components import talker_prefill

    stock, start = talker_prefill.load_thinker_embedding_rows, str(qwen.checkpoint("a"))
    monkeypatch.setattr(talker_prefill, "load_thinker_embedding_rows", stock)  # Restored after the test.
    tokens, embeddings = [3, 9, 3], ThinkerEmbeddings(start)
    assert torch.equal(talker_prefill.load_thinker_embedding_rows(start, tokens), stock(start, tokens))
    embeddings.load(qwen.thinker("b").state_dict().items())
    assert torch.equal(
        talker_prefill.load_thinker_embedding_rows(start, tokens), stock(str(qwen.checkpoint("b")), tokens)
    )
