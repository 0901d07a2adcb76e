"""The operators with which newer releases' CPU model runner keeps its batch and samples, in plain torch."""

import torch

from torch_cpu_vllm.kernels import operator, requests_of


def _batch(slots, starts):
    """Each request's number in the batch, its slot in the runner's state, and its rows."""
    return ((request, slot, rows) for slot, (request, rows) in zip(slots.tolist(), requests_of(starts), strict=False))


@operator
def gather_block_table_cpu(table, out, slots, blocks, padded):
    out[:padded] = 0
    out[: len(slots)] = table[slots.long()]


@operator
def compute_slot_mapping_cpu(table, mapping, slots, starts, positions, block_size, enabled, pad):
    mapping.fill_(pad)
    if enabled:
        for _, slot, rows in _batch(slots, starts):
            at = positions[rows]
            mapping[rows] = table[slot, at // block_size] * block_size + at % block_size


@operator
def prepare_prefill_inputs_cpu(ids, following, slots, starts, tokens, prefill, computed):
    for _, slot, rows in _batch(slots, starts):
        start = int(computed[slot])
        end = start + rows.stop - rows.start
        if start < prefill[slot]:
            ids[rows] = tokens[slot, start:end]
            if end < prefill[slot]:
                following[..., slot] = tokens[slot, end]


@operator
def prepare_pos_seq_lens_cpu(slots, starts, computed, positions, lengths):
    lengths.zero_()
    for request, slot, rows in _batch(slots, starts):
        start = int(computed[slot])
        lengths[request] = end = start + rows.stop - rows.start
        positions[rows] = torch.arange(start, end)


@operator
def prepare_mrope_positions_cpu(positions, of_prompts, shifts, slots, starts, prefill, computed):
    for _, slot, rows in _batch(slots, starts):
        at = torch.arange(rows.stop - rows.start) + computed[slot]
        own = of_prompts.unflatten(0, (-1, len(positions)))[slot]
        positions[:, rows] = own[:, at] if computed[slot] < prefill[slot] else at + shifts[slot]


@operator
def combine_sampled_and_draft_tokens_cpu(ids, slots, last, starts, lengths, prefill, *_):
    for request, slot, rows in _batch(slots, starts):
        if lengths[request] > prefill[slot]:
            ids[rows.stop - 1] = last[slot].item()
    return starts[1 : len(slots) + 1].long() - 1


@operator
def post_update_cpu(slots, computed, last, counts, sampled, accepted, rejected, starts, tokens, total):
    for request, slot in enumerate(slots.tolist()):
        if slot < 0:
            continue
        for token in sampled[request, : accepted[request]].tolist():
            last[slot] = tokens[slot, total[slot]] = token
            total[slot] += 1
            if counts is not None:
                counts[slot, token] += 1
        stepped = 0 if starts is None else starts[request + 1] - starts[request]
        computed[slot] += stepped - rejected[request]


@operator
def gumbel_sample_cpu(logits, slots, temperatures, seeds, positions, scales, *_):
    picks = logits.argmax(-1)
    for row, slot in enumerate(slots.tolist()):
        if temperature := float(temperatures[slot]):
            generator = torch.Generator().manual_seed(hash((int(seeds[slot]), int(positions[row]))) % 2**63)
            chances = (logits[row].float() / (temperature if scales else 1)).softmax(-1)
            picks[row] = torch.multinomial(chances, 1, generator=generator)
    return picks
