"""What the tests ask a scheduler, by collective RPC, and a loader of a user's own."""

import zlib


def settings(scheduler):
    from sglang.srt.runtime_context import get_schedule

    return {"overlap": not get_schedule().disable_overlap_schedule}


def kind(scheduler):
    return type(scheduler).__name__


def run_out_of_host_memory(scheduler):
    """The next sleep fails as it copies the weights to the host."""
    from omnictl_sglang import memory

    stock = memory.tensors_of

    def fail(module):
        memory.tensors_of = stock
        raise MemoryError("no room on the host")

    memory.tensors_of = fail


def delay_saving_buffers(_scheduler):
    """In the next sleep the GPU copies the model's buffers a second late, as when another process keeps it busy.

    Llama has no buffer in the weights' memory, as Gemma 3 has, so a weight is copied too.
    """
    import torch
    from sglang.srt.managers.scheduler_components import weight_updater

    stock = weight_updater._export_static_state

    def export(model):
        weight_updater._export_static_state = stock
        saved, weight = stock(model), next(model.parameters()).data
        copy = torch.empty_like(weight)
        torch.cuda._sleep(2_000_000_000)
        copy.copy_(weight)
        return saved

    weight_updater._export_static_state = export


def adapters_held(scheduler):
    return len(scheduler.tp_worker.model_runner.lora_manager.loras)


def draft_weights(scheduler, names):
    [(_, runner)] = scheduler.draft_worker.weight_update_runners()
    return [runner.model.get_parameter(name).tolist() for name in names]


def graph_runner(scheduler):
    """Marks the decode graphs, and says whether they had the mark already."""
    graphs = scheduler.tp_worker.model_runner.decode_cuda_graph_runner
    marked, graphs.marked = hasattr(graphs, "marked"), True
    return {"kind": type(graphs).__name__, "marked": marked}


def load_negated(model, tensors):
    model.load_weights([(name, -tensor) for name, tensor in tensors])


def checksums(scheduler):
    """Of the parameters, and of what latent attention derives from them."""
    model = scheduler.tp_worker.model_runner.model
    tensors = dict(model.named_parameters())
    for name, module in model.named_modules():
        tensors |= {f"{name}.{key}": getattr(module, key) for key in ("w_kc", "w_vc") if hasattr(module, key)}
    return {name: zlib.crc32(tensor.detach().contiguous().numpy()) for name, tensor in tensors.items()}
