"""A user's own worker extension, and what the tests have a worker do."""

import ctypes
import threading
import time

from omnictl_vllm import WorkerExtension


class Own:
    def own_rank(self):
        return self.rank


class Mixed(Own, WorkerExtension):
    pass


def run_out_of_memory(worker):
    """The next update fails as it processes its second block's attention, before that layer's all-reduce."""
    method = worker.get_model().model.layers[1].self_attn.o_proj.quant_method

    def fail(_layer):
        del method.process_weights_after_loading
        raise MemoryError("no room for the layer")

    method.process_weights_after_loading = fail


def return_freed_memory(worker):
    """From now on malloc hands memory back as it is freed, so that a process's size is what it holds."""
    libc, mmap_threshold = ctypes.CDLL(None), -3
    libc.mallopt(mmap_threshold, 1 << 16)
    libc.malloc_trim(0)

    def keep_trimming():
        """A large block may still come from a hole in a heap, and only a trim returns that one."""
        while True:
            time.sleep(0.02)
            libc.malloc_trim(0)

    if not hasattr(worker, "trimming"):
        worker.trimming = threading.Thread(target=keep_trimming, daemon=True)
        worker.trimming.start()
