"""Counts what an operation saves for its backward pass."""

import torch
from torch import Tensor

from freenorm._cli.timing import Inputs
from freenorm._cli.workload import Way, Workload, compiled, fresh_leaves


def saved_bytes(forward: Way, inputs: Inputs) -> int:
    """Each storage counts once and in full, those of the inputs too."""
    forward(fresh_leaves(inputs))  # Tracing may save tensors of its own.
    storages: dict[int, torch.UntypedStorage] = {}  # Kept alive, so that no address is reused.

    def pack(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        storages[storage.data_ptr()] = storage
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        forward(fresh_leaves(inputs))
    return sum(storage.nbytes() for storage in storages.values())


def compare(workload: Workload, device: str = "cuda") -> dict[str, float]:
    inputs = workload.make_inputs(device)
    theirs = saved_bytes(compiled(workload.pytorch), inputs)
    ours = saved_bytes(workload.ours, inputs)
    return {"compiled": theirs, "freenorm": ours, "vs_compiled": theirs / ours}
