"""Counts what an operation saves for its backward pass, and the most that a step allocates."""

import gc
from collections.abc import Callable

import torch
from torch import Tensor

from freenorm._bench.timing import Inputs
from freenorm._bench.workloads.workload import Way, Workload, compiled, fresh_leaves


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


def peak_bytes(function: Callable[[], object]) -> int:
    """The most GPU memory in use during the call, beyond what was in use before it."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    function()
    return torch.cuda.max_memory_allocated() - before


def _row(theirs: int, ours: int) -> dict[str, float]:
    return {"compiled": theirs, "freenorm": ours, "vs_compiled": theirs / ours}


def compare(workload: Workload, device: str = "cuda") -> dict[str, float]:
    inputs = workload.make_inputs(device)
    return _row(saved_bytes(compiled(workload.pytorch), inputs), saved_bytes(workload.ours, inputs))


def compare_peaks(workload: Workload) -> dict[str, float]:
    inputs = workload.make_inputs()

    def peak_of(step: Way) -> int:
        step(inputs)  # Compiling and tuning allocate too.
        gc.collect()  # Or what they left might be freed during the step, and count against it.
        return peak_bytes(lambda: step(inputs))

    theirs, ours = workload.compiled_ways()["compiled"], workload.eager_ways()["freenorm"]
    return _row(peak_of(theirs), peak_of(ours))
