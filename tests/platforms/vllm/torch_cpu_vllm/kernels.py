"""The operators of `vllm._C` that a decoder needs, in plain torch."""

import itertools

import torch
from torch.nn.functional import scaled_dot_product_attention, silu

OPERATORS = {}


def operator(function):
    OPERATORS[function.__name__] = function
    return function


def install():
    for name, function in OPERATORS.items():
        setattr(torch.ops._C, name, function)


def requests_of(starts):
    """Each request's row in the block table, and its rows in the batch."""
    return enumerate(itertools.starmap(slice, itertools.pairwise(starts.tolist())))


def slot_mapping(tokens, max_tokens, starts, positions, block_table, stride, slots, block_size, *_):
    for request, rows in requests_of(starts):
        at = positions[rows]
        slots[rows] = block_table[request, at // block_size] * block_size + at % block_size


@operator
def init_cpu_memory_env(nodes):
    """Binds memory to a NUMA node, which only matters for speed."""


@operator
def get_scheduler_metadata(*_):
    return torch.empty(0)


@operator
def cpu_attn_reshape_and_cache(key, value, key_cache, value_cache, slots, *_):
    slots = slots[: len(key)]
    for new, cache in ((key, key_cache), (value, value_cache)):
        by_slot = cache.transpose(1, 2)  # block, slot, head, channel
        by_slot[slots // by_slot.shape[1], slots % by_slot.shape[1]] = new[: len(slots)]


@operator
def cpu_attention_with_kv_cache(
    query, key_cache, value_cache, out, starts, lengths, scale, causal, alibi, window, table, softcap, _, sinks, *__
):
    if alibi is not None or sinks is not None or softcap:
        raise NotImplementedError("the test platform has no ALiBi, attention sinks or soft cap")
    block_size = key_cache.shape[2]
    for request, rows in requests_of(starts):
        length = int(lengths[request])
        blocks = table[request, : (length + block_size - 1) // block_size].long()
        keys, values = (cache[blocks].movedim(1, 0).flatten(1, 2)[:, :length] for cache in (key_cache, value_cache))
        queries = query[rows].movedim(1, 0)
        known = length - queries.shape[1]
        visible = torch.ones(queries.shape[1], length, dtype=torch.bool)
        if causal:
            visible = visible.tril(known)
        if window > 0:
            visible = visible.triu(known - window + 1).tril(known + window - 1)
        attended = scaled_dot_product_attention(queries, keys, values, visible, scale=scale, enable_gqa=True)
        out[rows] = attended.movedim(0, 1)


@operator
def rotary_embedding(positions, query, key, head_size, table, neox, *_):
    cos, sin = table[positions.reshape(-1)].unsqueeze(1).chunk(2, -1)
    for tensor in (query, key):
        if tensor is None:
            continue
        rotated = tensor.view(len(cos), -1, head_size)[..., : table.shape[-1]]
        real, imaginary = rotated.chunk(2, -1) if neox else (rotated[..., 0::2], rotated[..., 1::2])
        real[...], imaginary[...] = real * cos - imaginary * sin, real * sin + imaginary * cos


@operator
def silu_and_mul(out, fused):
    half = out.shape[-1]
    torch.mul(silu(fused[..., :half]), fused[..., half:], out=out)


@operator
def greedy_argmax(logits):
    return logits.argmax(-1).reshape(-1)


@operator
def fused_gumbel_argmax(logits, seeds):
    picks = [
        torch.multinomial(row.float().softmax(-1), 1, generator=torch.Generator().manual_seed(seed))
        for row, seed in zip(logits, seeds.tolist(), strict=True)
    ]
    return torch.cat(picks)


def run_experts(out, tokens, w13, w2, shares, chosen):
    out.zero_()
    for expert in chosen.unique().tolist():
        rows, choices = (chosen == expert).nonzero(as_tuple=True)
        gate, up = (tokens[rows] @ w13[expert].T).chunk(2, -1)
        answer = (silu(gate) * up) @ w2[expert].T
        out.index_add_(0, rows, answer * shares[rows, choices, None].to(out.dtype))


@operator
def prepack_moe_weight(weight, packed, isa):
    """A real change of layout, so that experts which miss it, or get it twice, answer wrongly."""
    packed.copy_(weight.roll(1, -1))


@operator
def cpu_fused_moe(out, tokens, w13, w2, bias13, bias2, shares, chosen, weighted_already, activation, isa):
    if bias13 is not None or bias2 is not None or weighted_already or activation != "silu":
        raise NotImplementedError("the test platform runs only SiLU experts without biases")
    run_experts(out, tokens, w13.roll(-1, -1), w2.roll(-1, -1), shares, chosen)
