"""Builds attention calls, runs them on a chosen path, and compares the results with a plain loop.

A call is a dictionary of keyword arguments. It is `flash_norm_attention`'s if it has a `pre_norm`.
"""

from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import accumulate

import pytest
import torch

from support.attention_loop import exact, is_near_a_kink, unfused
from support.baselines import ERROR_ALLOWANCE, assert_accurate
from support.calls import explain, run
from support.gradients import (
    KINKS,
    OperatorCalls,
    assert_gradients_accurate,
    exact_gradients,
    forward,
    gradients,
)
from support.paths import Path, as_hopper, on_hopper, poison_free_memory, set_unsupported

AFFINE = ("pre_norm_weight", "pre_norm_bias", "post_norm_weight")
TENSORS = ("q", "k", "v", *AFFINE)
LENGTHS = (70, 0, 1, 130)
LARGE_BATCH = {"lengths": (1, 127, 12000, 129, 0, 7743), "heads": 3, "affine": AFFINE}
MANY_QUERIES = 1000  # The keys' gradients of a longer sequence would hide those of the others.
BLOCK = {"pre_norm": "layer", "post_norm": "rms", "inner_residual": True, "outer_residual": True}
BAD_OFFSETS = [  # For 160 rows.
    (0, 90, 40),
    (0, 5, 200),
    (-7, 5, 133),
    (170, 180, 190),
    (2**31 - 1, -(2**31), 9),
    (0, 2**32 + 5, -(2**40)),
]
SHORT_KV, LONG_KV = (64, 0), (128, 0)  # The tiles that force each pair of kernels.
KERNELS = {SHORT_KV: "short-KV attention", LONG_KV: "long-KV attention"}


def step(call, upstream):
    return *run(call), *gradients(run, call, [upstream], TENSORS)


def captured(function):
    """Returns the graph and its results, after the warm-up that PyTorch's operators need."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        function()
    with torch.cuda.graph(graph, stream=stream):
        return graph, function()


@contextmanager
def deterministic(is_on=True):
    was_on = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(is_on)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(was_on)


@dataclass(frozen=True)
class AttentionPath(Path):
    is_deterministic: bool = False

    def for_call(self, call):
        """A transport can be forced only where heads have statistics to exchange."""
        exchanges = call["q"].shape[-2] > 1 and (call.get("pre_norm") or call.get("post_norm"))
        is_transport = self.name in ("cluster", "global")
        return replace(self, name="one_tile") if is_transport and not exchanges else self

    @property
    def uses_the_operators(self):
        return self.name in ("fused", "one_tile", "cluster", "global", "portable")

    def _poison(self):
        if self.device == "cuda":
            poison_free_memory()

    def run(self, call):
        self._poison()
        with self.for_call(call).forced():
            if self.device == "cuda" and self.tile in KERNELS:
                assert explain(call).kernel.startswith(KERNELS[self.tile])
            if self.name == "portable":
                assert explain(call).kernel.startswith("portable attention")
            return run(call)

    def check(self, call):
        results = self.run(call)
        assert_matches(results, call)
        return results[0]

    def step(self, call, upstream, wanted=TENSORS):
        """The output and the gradients. The backward pass inherits the forced path."""
        outputs = []

        def keeping_the_output(call):
            outputs.extend(self.run(call))
            return outputs

        backward = forward(keeping_the_output, call, wanted)
        self._poison()
        with deterministic(self.is_deterministic), OperatorCalls() as calls:
            grads = backward([upstream])
        assert "attention_backward" in calls.arguments or not self.uses_the_operators
        return outputs[0].detach(), grads

    def gradients(self, call, upstream, wanted=TENSORS):
        return self.step(call, upstream, wanted)[1]

    def upstream_for(self, call):
        upstream = upstream_for(call)
        # The luck of one rounding would outweigh every other error. PyTorch's path rounds no n.
        if self.uses_the_operators and call.get("activation") in KINKS:
            upstream[is_near_a_kink(call)] = 0
        return upstream

    def check_gradients(self, call, wanted=TENSORS):
        upstream = self.upstream_for(call)
        output, grads = self.step(call, upstream, wanted)
        assert_gradients_match(grads, call, upstream, wanted)
        return output

    def assert_gradients_repeat(self, call, times):
        upstream = torch.randn_like(call["q"])
        first = self.gradients(call, upstream)
        for _ in range(times):
            assert all(map(torch.equal, self.gradients(call, upstream), first))

    def check_a_gradient_penalty(self, call, upstream):
        def gradient_of(function):
            def gradient(call):
                (output,) = function(call)
                grad = upstream.to(output)
                return torch.autograd.grad(output, call["q"], grad, create_graph=True)

            return gradient

        grads = gradients(gradient_of(self.run), call, [upstream], "qkv")
        assert_gradients_accurate(grads, call, [upstream], "qkv", gradient_of(unfused))

    def check_training(self, call):
        """The output, whether or not anything is saved for a backward pass, and every gradient."""
        outputs = *self.run(call), self.check_gradients(call)
        assert_accurate(outputs, exact(call) * 2, unfused(call) * 2)


@dataclass(frozen=True)
class OperatorPath(AttentionPath):
    """The operators' CPU kernels, and so everything but the GPU's."""

    name: str = "cpu"
    uses_the_operators = True

    def forced(self, backward=False):
        return as_hopper()


@dataclass(frozen=True)
class PyTorchPath(AttentionPath):
    """PyTorch's operators on a GPU, as for fp32 or a head size that no kernel takes."""

    name: str = "pytorch"

    @contextmanager
    def forced(self, backward=False):
        with pytest.MonkeyPatch.context() as monkeypatch:
            set_unsupported(monkeypatch, "a test asks for PyTorch's operators")
            yield


CPU = pytest.param(AttentionPath("cpu"), id="cpu")
OPERATOR = pytest.param(OperatorPath(), id="operator")
UNFUSED = pytest.param(PyTorchPath(), id="unfused", marks=pytest.mark.gpu)
# Planned for one SM, a CTA takes all heads and runs the norms, and nothing is split.
PORTABLE = pytest.param(AttentionPath("portable", sm_count=1), id="portable", marks=pytest.mark.gpu)
# A small call has far fewer CTAs than this, so its norms run apart, and a long side is split.
SPREAD = pytest.param(AttentionPath("portable", sm_count=1000), id="spread", marks=pytest.mark.gpu)
FUSED = on_hopper(AttentionPath("fused"), "fused")
TRANSPORTS = [on_hopper(AttentionPath(name), name) for name in ("cluster", "global")]
LONG_KEYS = on_hopper(AttentionPath("fused", LONG_KV), "long_keys")
ORDERED = on_hopper(AttentionPath("fused", LONG_KV, is_deterministic=True), "long_keys_ordered")


def on_paths(*paths):
    return pytest.mark.parametrize("path", paths)


def offsets_of(lengths, device, first=0):
    return torch.tensor(list(accumulate(lengths, initial=first)), dtype=torch.int32, device=device)


def make_call(
    device,
    lengths=LENGTHS,
    *,
    dense=None,
    shares_q=False,
    padding=(0, 0),
    heads=2,
    key_heads=None,
    keys=128,
    size=128,
    dtype=torch.bfloat16,
    affine=(),
    affine_dtype=None,
    block=BLOCK,
    **options,
):
    """q is packed with `padding` rows before and after, unless `dense` gives its (B, L).

    `keys` is a number, or the lengths of jagged keys. With `block={}` the call is `gdpa`'s.
    """

    def normal(*shape, mean=0.0, std=1.0, dtype=dtype):
        return (torch.randn(shape, device=device) * std + mean).to(dtype)

    call = block | options
    if dense:
        rows, batch = dense, dense[0]
    else:
        rows, batch = (sum(lengths) + sum(padding),), len(lengths)
        call["cu_seqlens_q"] = offsets_of(lengths, device, padding[0])
    if isinstance(keys, int):
        key_rows, most = (batch, keys), keys
    else:
        key_rows, most = (sum(keys) + sum(padding),), max(keys, default=0)
        call |= {"cu_seqlens_k": offsets_of(keys, device, padding[0]), "max_seqlen_k": most}
    # Each head has its own mean, so a norm over fewer than all of them is wrong.
    means = torch.linspace(-0.5, 1, heads, device=device)[:, None]
    call["q"] = normal(*((1, dense[1]) if shares_q else rows), heads, size, mean=means)
    call["k"] = normal(*key_rows, key_heads or heads, size)
    # Keeps the attention about as large as the residuals, so that none of the three hides another.
    power = 0.25 if call.get("activation") == "softmax" else -0.5
    call["v"] = normal(*key_rows, key_heads or heads, size, std=max(most, 1) ** power)
    for name in affine:
        call[name] = normal(heads * size, mean=0.75, std=0.5, dtype=affine_dtype or dtype)
    return call


def nested(rows, offsets, **lengths):
    return torch.nested.nested_tensor_from_jagged(rows, offsets, **lengths)


def assert_matches(results, call):
    assert_accurate(results, exact(call), unfused(call))


def assert_as_accurate(result, truth, baseline, call):
    if result.dtype == torch.float32 != call["q"].dtype:
        # With no last rounding to dwarf them, the largest of so few errors is a matter of luck.
        assert (result.shape, result.dtype) == (baseline.shape, baseline.dtype)
        assert (result - truth).norm() <= ERROR_ALLOWANCE * (baseline - truth).norm()
    else:
        assert_accurate([result], [truth], [baseline])


def assert_gradients_match(grads, call, upstream, wanted=TENSORS):
    names = [name for name in wanted if name in call]
    exacts = exact_gradients(call, [upstream], wanted, unfused)
    baselines = gradients(unfused, call, [upstream], wanted)
    only_q_is_packed = "cu_seqlens_q" in call and "cu_seqlens_k" not in call
    is_short = call["cu_seqlens_q"].diff() <= MANY_QUERIES if only_q_is_packed else None
    for name, grad, truth, baseline in zip(names, grads, exacts, baselines, strict=True):
        assert_as_accurate(grad, truth, baseline, call)
        if name in ("k", "v") and is_short is not None and not is_short.all():
            assert_accurate([grad[is_short]], [truth[is_short]], [baseline[is_short]])


def assert_does_no_harm(path, call, names, offsets):
    """With `offsets` for these arguments, both passes finish and write only their own results."""
    bad = torch.tensor(offsets, device=path.device)
    call = call | dict.fromkeys(names, bad.int() if max(offsets) < 2**31 else bad)
    # The results that are as large as q will be cut from the gaps among these.
    fences = [torch.ones_like(call["q"]) for _ in range(25)]
    del fences[3::3]
    with path.forced(), deterministic(path.is_deterministic):
        step(call, fences[0])
    assert (torch.stack(fences) == 1).all()


def upstream_for(call):
    """Correlated with the post-norm's output: noise would hide the terms that correct for it."""
    (output,) = unfused(call | {"outer_residual": False})
    return output + 0.5 + torch.randn_like(output)
