"""Omni's SDPA backend is plain torch, but it dispatches on the platform and knows no CPU."""

from vllm_omni.diffusion.attention.backends import sdpa


class Attention(sdpa.SDPAImpl):
    def forward(self, *args, **kwargs):
        return self.forward_cuda(*args, **kwargs)


class Backend(sdpa.SDPABackend):
    get_impl_cls = staticmethod(lambda: Attention)
