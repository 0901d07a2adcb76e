"""The two-byte words in which two buffers differ, as their new values and the gaps between them.

A gap byte below 255 skips that many words and takes the next. 255 skips 255 words and takes none. With 1% of the words
changed, a change costs 3.09 bytes. Values are sent, not differences, so applying a patch twice does no harm.
"""

from __future__ import annotations

import torch

_SKIP = 255


def encode(differs: torch.Tensor, new: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """`differs` is a mask over the int16 words of `new`. Returns the values and the gaps, on their device."""
    positions = differs.nonzero().squeeze(1)
    if not len(positions):
        return new[:0].clone(), new.new_empty(0, dtype=torch.uint8)
    skipped = torch.diff(positions, prepend=positions.new_full((1,), -1)) - 1
    places = (skipped // _SKIP + 1).cumsum(0) - 1
    gaps = new.new_full((int(places[-1]) + 1,), _SKIP, dtype=torch.uint8)
    gaps[places] = (skipped % _SKIP).to(torch.uint8)
    return new[positions], gaps


def apply(words: torch.Tensor, values: torch.Tensor, gaps: torch.Tensor) -> bool:
    """False, with nothing written, if the patch does not fit `words`."""
    takes = gaps != _SKIP
    positions = ((gaps + takes).cumsum(0, dtype=torch.int64) - 1)[takes]
    if len(positions) != len(values) or (len(positions) and int(positions[-1]) >= len(words)):
        return False
    words[positions] = values
    return True
