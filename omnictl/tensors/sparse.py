"""Where two buffers differ, as the new values and the gaps between them.

The values are two-byte words, or single bytes where most words keep one of theirs, as after a small optimizer step. A
gap byte below 224 skips that many values and takes the next. The others skip 1 to 32 times 224, and take none. Values
are sent, not differences, so applying a patch twice does no harm.
"""

from __future__ import annotations

import torch

_STRIDE = 224
_MOST_STRIDES = 256 - _STRIDE
#: With more bytes than this for each changed word, their gaps cost more than the unchanged bytes would.
_BYTES_A_WORD = 1.3


def encode(differs: torch.Tensor, old: torch.Tensor, new: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the patch from `old` to `new`: its values and gaps, as bytes.

    `differs` is a mask over the int16 words of both.
    """
    positions = differs.nonzero().squeeze(1)
    if not len(positions):
        return new.new_empty(0, dtype=torch.uint8), new.new_empty(0, dtype=torch.uint8)
    values = new[positions].view(torch.uint8)
    halves = (values != old[positions].view(torch.uint8)).nonzero().squeeze(1)
    if len(halves) < _BYTES_A_WORD * len(positions):
        positions, values = 2 * positions[halves // 2] + halves % 2, values[halves]
    skipped = torch.diff(positions, prepend=positions.new_full((1,), -1)) - 1
    strides = skipped // _STRIDE
    places = ((strides + _MOST_STRIDES - 1) // _MOST_STRIDES + 1).cumsum(0) - 1
    gaps = new.new_full((int(places[-1]) + 1,), 255, dtype=torch.uint8)
    # Where there is no stride to skip, this hits another value's place, which the next line writes again.
    gaps[places - 1] = (_STRIDE + (strides - 1) % _MOST_STRIDES).to(torch.uint8)
    gaps[places] = (skipped % _STRIDE).to(torch.uint8)
    return values, gaps


def apply(words: torch.Tensor, values: torch.Tensor, gaps: torch.Tensor) -> bool:
    """Writes a patch into `words`. Returns False, with nothing written, if the patch does not fit."""
    takes, codes = gaps < _STRIDE, gaps.long()
    positions = (torch.where(takes, codes + 1, (codes - _STRIDE + 1) * _STRIDE).cumsum(0) - 1)[takes]
    if not len(positions):
        return not len(values)
    target = words.view(torch.uint8) if len(values) == len(positions) else words
    if len(values) != len(positions) * target.element_size() or int(positions[-1]) >= len(target):
        return False
    target[positions] = values.view(target.dtype)
    return True
