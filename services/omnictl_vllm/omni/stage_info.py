"""What a stage tells the front end as it joins."""

from typing import NamedTuple


class StageInfo(NamedTuple):
    """What the front end must know of a stage. Its config may live in another process."""

    diffusion: bool
    #: Whether it can pause with requests running, as `in_flight="keep"` needs.
    pauses: bool
    sleeps: bool
    #: Why it takes no adapters. Empty if it does.
    no_lora: str
    components: list[str]
    #: The components that a trainer may send at each step. A VAE or a text encoder is not among them.
    trainable: list[str]
