"""What a stage tells the front end as it joins."""

from typing import NamedTuple


class Facts(NamedTuple):
    """What the front end must know of a stage. Its config may live in another process."""

    diffusion: bool
    pauses: bool
    sleeps: bool
    no_lora: str
    components: list[str]
    #: Those that a trainer may send at each step. A VAE or a text encoder is none of them.
    trainable: list[str]
