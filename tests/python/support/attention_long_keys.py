"""Compares the long-KV kernels with the loop, as a whole and in each sequence by itself."""

import pytest
import torch

from support.attention import TENSORS, assert_as_accurate
from support.attention_loop import sequences, unfused
from support.baselines import ERROR_ALLOWANCE
from support.calls import map_tensors
from support.gradients import forward
from support.paths import kernels_run

EDGES = (1, 63, 64, 65, 127, 128, 129, 255, 256, 257, 385)  # Around tiles and their halves.
# A whole tile of each kind, more queries than keys, and the reverse.
JAGGED = {"lengths": (128, 300, 0, 70, 5), "keys": (128, 140, 9, 385, 0), "padding": (3, 70)}

either_kind = pytest.mark.parametrize("activation", ["silu", "softmax"])
either_size = pytest.mark.parametrize("size", [64, 128])


def in_blocks(queries, keys):
    """A random mask for two sequences, which shows or hides 64 x 64 scores at a time."""
    is_shown = torch.rand(2, 1, queries // 64 + 1, keys // 64 + 1, device="cuda") < 0.3
    return is_shown.repeat_interleave(64, 2).repeat_interleave(64, 3)[..., :queries, :keys]


def merges_in(function):
    """How many of its results were split."""
    return sum("merge_splits" in kernel for kernel in kernels_run(function))


def of_the_loop(call, upstream, wanted, function=unfused):
    """The output, and then the gradients."""
    with torch.no_grad():
        (output,) = function(call)
    return output, *forward(function, call, wanted)([upstream])


def _norms(tensor, offsets):
    return torch.stack([each.norm() for each in sequences(tensor.double(), offsets)])


def _usual_norms(name, call, upstream):
    """For each sequence, a modest guess at a result's norm if none of its terms cancel.

    Where they do, as in softmax's gradients with one key, their roundings are left over.
    """
    queries, keys = (
        _norms(torch.ones_like(tensor[..., 0, 0]), call.get(offsets)).square()
        for tensor, offsets in [(upstream, "cu_seqlens_q"), (call["k"], "cu_seqlens_k")]
    )
    value, grad = (each.double().square().mean().sqrt() for each in (call["v"], upstream))
    term = {"output": value, "q": value * grad, "k": value * grad, "v": grad}[name]
    weight = keys.clamp(min=1) ** -0.5 if call.get("activation") == "softmax" else 1
    return term * weight * (queries * upstream.shape[-2:].numel()).sqrt()


def _assert_each_sequence_matches(name, result, truth, baseline, call, upstream):
    """A short sequence has too few roundings for luck to even out, so it gets a unit of slack."""
    offsets = call.get("cu_seqlens_k" if name in ("k", "v") else "cu_seqlens_q")
    sizes = _norms(truth, offsets) + _usual_norms(name, call, upstream)
    slack = torch.finfo(result.dtype).eps * sizes
    bounds = ERROR_ALLOWANCE * _norms(baseline - truth, offsets) + slack
    is_right = _norms(result - truth, offsets) <= bounds
    assert is_right.all(), (
        f"{name} is wrong in sequences {(~is_right).nonzero().flatten().tolist()}"
    )
    if offsets is not None:
        assert not result[: offsets[0]].any()
        assert not result[offsets[-1] :].any()


def check(path, call, wanted=TENSORS, as_a_whole=True):
    """The output, with and without what a backward pass needs, and the `wanted` gradients.

    A call whose errors come mostly from a few rows cannot be judged `as_a_whole`.
    """
    upstream = path.upstream_for(call)
    output, grads = path.step(call, upstream, wanted)
    names = ["output", *(name for name in wanted if name in call)]
    truths = of_the_loop(map_tensors(torch.Tensor.double, call), upstream, wanted)
    baselines = of_the_loop(call, upstream, wanted)
    cases = list(zip(names, (output, *grads), truths, baselines, strict=True))
    for name, *case in [("output", *path.run(call), truths[0], baselines[0]), *cases]:
        has_sequences = name in ("output", "k", "v") or call[name].shape == output.shape
        if has_sequences:
            _assert_each_sequence_matches(name, *case, call, upstream)
        if as_a_whole or not has_sequences:
            assert_as_accurate(*case, call)
