"""Where the schedulers listen for the front end's messages, and how they know one."""

import tempfile
from typing import Any

#: Our messages are stock RPC requests for this method. The `rid` of each is the address for its reply.
METHOD = "omnictl"


def inbox(port_args: Any, copy: int) -> str:
    """The Unix socket of the first rank of one data-parallel copy of the model."""
    return f"ipc://{tempfile.gettempdir()}/omnictl-{port_args.instance_id}-{copy}"
