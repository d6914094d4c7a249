"""A large step of every family of persistent kernels, for the tests that share the GPU.

Each CTA has several pieces of work, so which of them it claims depends on what else is running.
"""

import random
import re
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

import pytest
import torch
from torch.utils._pytree import tree_leaves

from freenorm._calls.stages import Norm
from freenorm._ops import operators
from freenorm._reference.backward import FoldGradDtypes
from support import attention
from support.attention import AFFINE, LONG_KV, SHORT_KV, deterministic
from support.calls import EVERYTHING, VECTORS, every_tensor, explain, make_call, run
from support.gradients import TENSORS, results_and_gradients
from support.mlp import BACKWARD, DOWN, Subject, request_of
from support.operations import OPERATIONS
from support.paths import Path, kernels_run

FREE, FUSED = Path("fastest"), Path("fused")
TILE = (128, 256)
TOKENS = 104_000
# The gradient of a post-residual is the upstream tensor itself, which must not be overwritten.
WANTED = [name for name in TENSORS if name != "post_residual"]

REGROUPED = ("PostNorm", "NormBackward")
LAZY = ("PreNorm", "NormBackward")
STREAMING = ("streaming_norm", "streaming_backward_kernel")
SHORT = ("short_attention_forward", "short_attention_backward")
LONG = ("long_attention_forward", "long_attention_backward")


@dataclass(frozen=True)
class Family:
    make: Callable[..., dict]  # From a device and a number of rows.
    rows: int
    kernels: tuple[str, ...]  # A part of the name of each kernel that a step must launch.
    path: Path = FREE
    backward: Path | None = None  # The backward pass takes `path` unless this is given.
    subject: Subject | None = None  # An operator to call directly, as autograd cannot force it.
    shrinkage: int = 2  # With this many times fewer rows, 16 steps at once fit in a few GiB.

    def on(self, path):
        return replace(self, path=path, backward=None)

    def shrunk(self):
        return replace(self, rows=self.rows // self.shrinkage)


def _rows_for(column_tiles):
    """Eight waves on the largest Hopper GPU. The last tile is ragged."""
    return 8 * 132 // column_tiles * TILE[0] - 5


def _maker(name, **settings):
    return partial(OPERATIONS[name].make, **{"norm": "layer", "options": EVERYTHING} | settings)


def regrouped(path, n, k=384, **settings):
    """Both passes of a norm between two linear layers take this `path`."""
    make = _maker("linear_norm_linear", k=k, n=n, p=k, **settings)
    return Family(make, _rows_for(-(-n // TILE[1])), REGROUPED, path)


def _lazy(name, rows, path, **settings):
    return Family(_maker(name, k=256, options=VECTORS, **settings), rows, LAZY, path, FUSED)


def _mlp_gemm(subject, kernel, path, **settings):
    make = partial(subject.make, k=256, n=1024, **settings)
    return Family(make, _rows_for(4), (kernel,), path, subject=subject)


def _norm(rows, n, options=VECTORS, **settings):
    return Family(_maker("norm", n=n, options=options, **settings), rows, STREAMING, shrinkage=6)


def _make_fold_backward(device, rows):
    call = make_call(device, rows, 512, 512, norm="layer", options=VECTORS)
    folded, sums = torch.randn(rows, 512, device=device), torch.randn(rows, device=device)
    return call | {"folded": folded, "sums": sums}


def _fold_backward_arguments(call, request):
    """The call's `x` stands for a weight with very many rows."""
    norm = Norm(call["norm_weight"], call["norm_bias"], is_present=True, subtracts_mean=True)
    return call["x"], call["folded"], call["sums"], norm, FoldGradDtypes(*[call["x"].dtype] * 3)


FOLD_BACKWARD = Subject(
    operators.fold_backward, _make_fold_backward, _fold_backward_arguments, None
)


def _make_jagged(device, tokens, *, length, heads=4, keys=None, is_wide=False, **settings):
    """The sequences have about this mean `length`. With no `keys`, each has one for each query."""
    cuts = sorted(random.Random(0).choices(range(tokens), k=1 + tokens // length))
    lengths = tuple(end - start for start, end in pairwise([0, *cuts, tokens]))
    settings |= {} if "block" in settings else {"affine": AFFINE}
    call = attention.make_call(device, lengths, heads=heads, keys=keys or lengths, **settings)
    return call | {"q": call["q"].float()} if is_wide else call


def jagged(name, tile, tokens=TOKENS, **settings):
    """Attention, with both norms and their parameters unless the settings have a `block`."""
    kernels = SHORT if tile == SHORT_KV else LONG
    kernels += ("wide_pass_kernel",) if "is_wide" in settings else ()
    make = partial(_make_jagged, **settings)
    shrinkage = 3 if kernels == SHORT and tokens <= TOKENS else 6
    return Family(make, tokens, kernels, Path(name, tile), shrinkage=shrinkage)


GEMMS = {
    "one_tile": regrouped(Path("one_tile", TILE, 1), 256, k=72),
    "one_tile_pairs": regrouped(Path("one_tile", TILE, 2), 232, k=136, norm="rms"),
    "cluster": regrouped(Path("cluster", (128, 128), 4), 512, k=200),
    "global": regrouped(Path("global", TILE, 1), 1024),
    "global_pairs": regrouped(Path("global", TILE, 2), 1000, k=512, norm="rms"),
    "post_residual": Family(
        _maker("linear_norm", k=256, n=768),
        _rows_for(3),
        ("PostNorm", "streaming_backward_kernel"),
        Path("global", TILE),
    ),
    "linear_norm_backward": Family(
        _maker("linear_norm_backward", k=1024, n=1024, options=("norm_weight", "grad_sum")),
        _rows_for(4),
        ("NormBackward",),
        Path("global", TILE),
    ),
    "lazy_one_column": _lazy("norm_linear", _rows_for(1), Path("lazy", TILE, 1), n=256),
    "lazy_four_columns": _lazy(
        "norm_linear", _rows_for(2), Path("lazy", TILE, 2, band_width=2), n=(768, 232)
    ),
    "mlp": _lazy("norm_mlp", _rows_for(4), Path("lazy", TILE), n=1024, activation="gelu"),
    "gated_mlp": _lazy(
        "norm_mlp", _rows_for(4), Path("lazy", TILE), n=1024, activation="silu", gated=True
    ),
    "residual": _mlp_gemm(DOWN, "Residual", Path("unfused", TILE), options=["bias"]),
    "activation_backward": _mlp_gemm(
        BACKWARD, "ActivationBackward", Path("fused", TILE), gated=False, activation="gelu"
    ),
    "gate_backward": _mlp_gemm(
        BACKWARD, "ActivationBackward", Path("fused", TILE), gated=True, activation="silu"
    ),
}
ROW_LOOPS = {
    "narrow_norm": _norm(131_077, 512, EVERYTHING),
    "norm_in_a_cluster": _norm(16_389, 8200, norm="rms"),
    "norm_in_two_passes": _norm(16_389, 16_392),
    "fold_backward": Family(
        FOLD_BACKWARD.make, 131_077, ("fold_backward_kernel",), subject=FOLD_BACKWARD
    ),
}
_MANY_SHORT = {"length": 100, "keys": 72}
_FEW_LONG = {"tokens": 400_000, "length": 200_000, "keys": 128}
ATTENTION = {
    "short_gdpa": jagged("fused", SHORT_KV, **_MANY_SHORT, block={}),
    "short_cluster": jagged("cluster", SHORT_KV, **_MANY_SHORT),
    "short_global": jagged("global", SHORT_KV, **_MANY_SHORT),
    "few_sequences_gdpa": jagged("fused", SHORT_KV, **_FEW_LONG, block={}),
    "few_sequences_cluster": jagged("cluster", SHORT_KV, **_FEW_LONG),
    "few_sequences_global": jagged("global", SHORT_KV, **_FEW_LONG),
    "twelve_heads": jagged("global", SHORT_KV, TOKENS // 3, length=500, keys=100, heads=12),
    "long_gdpa": jagged("fused", LONG_KV, length=500, keys=300, size=64, block={}),
    "long_cluster": jagged("cluster", LONG_KV, length=500, activation="softmax", causal=True),
    "long_global": jagged("global", LONG_KV, length=500, keys=300),
    "fp32_stream": jagged("fused", SHORT_KV, length=500, keys=128, is_wide=True),
}
FAMILIES = GEMMS | ROW_LOOPS | ATTENTION

each_family = pytest.mark.parametrize("name", FAMILIES)


def sm_count():
    return torch.cuda.get_device_properties().multi_processor_count


class Step:
    """A family's forward and backward pass, with what they first gave on the whole, idle GPU."""

    def __init__(self, family, device="cuda"):
        self.family, self.device, self.call = family, device, family.make(device, family.rows)
        has_gradients = not family.subject and "grad_output" not in self.call
        self._upstream = [*map(torch.randn_like, self.forward() if has_gradients else ())]
        torch.cuda.empty_cache()  # The inputs were drawn in fp32.
        self.expected = self()
        self._synchronize()

    def _synchronize(self):
        getattr(torch, self.device).synchronize()

    @contextmanager
    def _forced(self):
        family = self.family
        is_wide = "q" in self.call and self.call["q"].dtype == torch.float32
        with (
            family.path.forced(),
            (family.backward or family.path).forced(backward=True),
            deterministic(family.kernels == LONG),  # Otherwise those add up dq in any order.
            torch.autocast(self.device, torch.bfloat16, enabled=is_wide),
        ):
            yield

    def _arguments(self):
        return self.family.subject.arguments(self.call, request_of(self.family.path))

    def forward(self):
        if subject := self.family.subject:
            return [
                it for it in tree_leaves(subject.operator(*self._arguments())) if it is not None
            ]
        with self._forced():
            return run(self.call)

    def __call__(self):
        """The results, and then the gradients. It never waits for the device."""
        if not self._upstream:
            return self.forward()
        with self._forced():
            return results_and_gradients(run, self.call, self._upstream, WANTED)

    def plan(self):
        """The kernels that the forward pass would launch on the current stream, in words."""
        if subject := self.family.subject:
            operator = subject.operator
            return operator.plan(*self._arguments()).kernel if operator.has_planner else ""
        with self._forced():
            return explain(self.call).kernel

    def planned_ctas(self):
        """The largest grid in the plan, or 0 if the plan names none."""
        plan = self.plan()
        assert plan != "PyTorch operators"
        return max(map(int, re.findall(r"(\d+) CTAs", plan)), default=0)

    @contextmanager
    def with_other_values(self):
        """For a warm-up, which would otherwise leave the right results in the freed memory."""
        inputs = [*filter(torch.is_floating_point, every_tensor(self.call)), *self._upstream]

        def scale(factor):
            self._synchronize()
            for tensor in inputs:
                tensor.mul_(factor)
            self._synchronize()

        scale(2)
        yield
        scale(0.5)

    def assert_launches_its_kernels(self, launched=None):
        launched = " ".join(kernels_run(self) if launched is None else launched)
        assert [kernel for kernel in self.family.kernels if kernel not in launched] == []

    def assert_same(self, *runs):
        _assert_unchanged([_changes(results, self.expected) for results in runs])

    def assert_close(self, results):
        """Another plan rounds elsewhere, and adds in another order. Gradients may be left out."""
        ulp = torch.finfo(torch.bfloat16).eps
        for index, result in enumerate(results):
            expected = self.expected[index]
            assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
            for order, ulps in [(2, 1.5), (torch.inf, 4)]:
                error, size = (it.norm(order).item() for it in (result - expected, expected))
                assert error <= ulps * ulp * size, f"in the {order}-norm of tensor {index}"

    def captured(self, stream):
        """Returns the graph and its results."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=stream):
            return graph, self()


def _changes(results, expected):
    """Whether each tensor differs or has a NaN. The answers stay on the device."""
    return torch.stack([(a != b).any() for a, b in zip(results, expected, strict=True)])


def _assert_unchanged(changes):
    changed = torch.stack(changes).any(0).nonzero().flatten().tolist()
    assert not changed, f"bits changed in tensors {changed}"


def assert_replays_give(expected, captures, streams, replays):
    """Starts the graphs together, each on its own stream, with NaNs in place of their results."""
    main, changes = torch.cuda.current_stream(), []
    for _ in range(replays):
        for _, results in captures:
            for result in results:
                result.fill_(torch.nan)
        for stream in streams:
            stream.wait_stream(main)
        for (graph, _), stream in zip(captures, streams, strict=True):
            with torch.cuda.stream(stream):
                graph.replay()
        for stream in streams:
            main.wait_stream(stream)
        changes += [_changes(results, expected) for _, results in captures]
    _assert_unchanged(changes)
