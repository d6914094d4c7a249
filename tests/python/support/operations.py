"""The table of operations. The tests in contracts/ check each property for every row that has it.

A new function of an `x` needs a row in `OPERATIONS`, a maker in linear_calls.py, an argument by
which `calls.function_of` and `baselines.unfused` know its calls, and any new tensor's name in
`gradients.TENSORS`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import torch

from support import attention, attention_loop, baselines
from support.baselines import assert_accurate
from support.calls import (
    EVERYTHING,
    VECTORS,
    folded,
    make_call,
    make_pre_norm_call,
    map_tensors,
    run,
    without,
)
from support.gradients import (
    TENSORS,
    assert_gradients_accurate,
    assert_step_matches,
    check_gradients,
    correlated_upstream,
    results_and_gradients,
)
from support.linear_calls import (
    BACKWARD_OPTIONS,
    make_backward_call,
    make_branch_call,
    make_linear_call,
    make_linear_norm_linear_call,
    make_mlp_call,
    make_mlp_norm_call,
    make_norm_call,
    make_norm_mlp_call,
    make_one_head_call,
    make_sandwich_mlp_call,
)
from support.paths import (
    CPU,
    FUSED,
    NO_NORM_PATHS,
    NORM_PATHS,
    PATHS,
    PRE_NORM_PATHS,
    UNFUSED,
    poison_free_memory,
)

OPTIONS = (*EVERYTHING, "zero_centered", "transposed")
WIDTH = 136


@dataclass(frozen=True)
class Operation:
    """How to build a call of a norm or of a chain of linear layers, and how to judge it."""

    maker: Callable[..., dict]
    options: tuple[str, ...] = ()
    # The forward pass's paths, which together reach each of its kernels.
    paths: Sequence = (CPU, UNFUSED, FUSED)
    input: str = "x"
    linears: int = 1  # How many follow one another.
    has_norm: bool = True
    norm_is_first: bool = False
    adds_input: bool = False
    has_activation: bool = False
    has_gate: bool = False  # The maker takes `gated`.
    has_own_output_width: bool = False  # The maker takes `p`.
    # The arguments with which identity weights leave only one norm. None if no arguments do.
    norm_alone: dict | None = field(default_factory=dict)
    # Each of these turns a call into another with equal results.
    equivalents: Sequence[Callable[[dict], dict]] = ()
    # From twice as many rows as outputs, the norm's backward pass runs in the GEMM.
    rows: int = 130

    norm_parameters = ("norm_weight", "norm_bias")

    def make(self, device, m=None, k=WIDTH, n=WIDTH, *, options=(), eps=None, **settings):
        """Leaves out the options and the settings that this operation does not take."""
        takes = {
            "activation": self.has_activation,
            "gated": self.has_gate,
            "p": self.has_own_output_width,
        }
        settings = without(settings, *(name for name in takes if not takes[name]))
        options = [name for name in options if name in self.options]
        call = self.maker(device, self.rows if m is None else m, k, n, options=options, **settings)
        return call if eps is None else call | {"eps": eps}

    def make_norm_alone(self, device, row, m=128, **settings):
        """A call whose every result row is the norm of `row`."""
        call = self.make(device, m, len(row), len(row), gated=False, **settings)
        call |= {name: torch.eye(len(row)).to(call["x"]) for name in call if "weight" in name}
        call["x"][:] = row.to(device)
        return call | self.norm_alone

    def unfused(self, call):
        return baselines.unfused(call)

    def exact(self, call):
        return self.unfused(map_tensors(torch.Tensor.double, call))

    def upstream_for(self, call):
        return correlated_upstream(call)

    def step(self, path, call, upstream, wanted=TENSORS, function=run):
        """The results, and then the `wanted` gradients."""
        if path.device == "cuda":
            poison_free_memory()
        with path.forced():
            return results_and_gradients(function, call, upstream, wanted)

    def assert_results_match(self, results, call):
        assert_accurate(results, self.exact(call), self.unfused(call))

    def assert_gradients_match(self, grads, call, upstream, wanted=TENSORS):
        assert_gradients_accurate(grads, call, upstream, wanted)

    def check_step(self, path, call, wanted=TENSORS):
        upstream = self.upstream_for(call)
        assert_step_matches(self.step(path, call, upstream, wanted), call, upstream, wanted)

    def check_traced(self, function, call):
        """Trains through a `function` that was traced from this operation."""
        check_gradients(function, call)


@dataclass(frozen=True)
class Attention(Operation):
    """Its settings are those of `attention.make_call`, and `norm` stands for `pre_norm`."""

    maker: Callable[..., dict] = attention.make_call
    input: str = "q"

    norm_parameters = ("pre_norm_weight", "pre_norm_bias")

    def make(self, device, *, norm=None, **settings):
        if self.norm_alone is None:
            return self.maker(device, **without(settings, "affine"))
        return self.maker(device, **settings, **{"pre_norm": norm} if norm else {})

    def make_norm_alone(self, device, row, *, norm, place="pre_norm", **settings):
        """Keys of zeros attend to nothing, so only the norm at `place` is left."""
        norms = {"pre_norm": None, "post_norm": None, place: norm}
        call = self.make(device, heads=len(row) // 128, keys=16, **norms, **settings)
        call["q"][:] = row.view(-1, 128).to(device)
        call["k"].zero_()
        return call | self.norm_alone

    def unfused(self, call):
        return attention_loop.unfused(call)

    def upstream_for(self, call):
        return [attention.upstream_for(call)]

    def step(self, path, call, upstream, wanted=TENSORS):
        output, grads = path.step(call, *upstream, wanted)
        return [output, *grads]

    def assert_gradients_match(self, grads, call, upstream, wanted=TENSORS):
        attention.assert_gradients_match(grads, call, *upstream, wanted)

    def check_step(self, path, call):
        path.check_training(call)

    def check_traced(self, function, call):
        upstream = self.upstream_for(call)
        output, *grads = results_and_gradients(function, call, upstream)
        self.assert_results_match([output], call)
        self.assert_gradients_match(grads, call, upstream)


def _all_but(*names):
    return tuple(name for name in OPTIONS if name not in names)


def _with_long_keys(operation):
    return replace(operation, maker=partial(operation.maker, keys=300), paths=[attention.ORDERED])


_NORM_LINEAR = Operation(
    make_pre_norm_call,
    (*VECTORS, "zero_centered", "transposed"),
    PRE_NORM_PATHS,
    norm_is_first=True,
    has_activation=True,
    equivalents=[folded],
)
_LINEAR_NORM_LINEAR = Operation(
    make_linear_norm_linear_call,
    _all_but("post_residual"),
    PATHS,
    linears=2,
    has_activation=True,
    has_own_output_width=True,
)
_NORM_MLP = replace(
    _NORM_LINEAR,
    maker=make_norm_mlp_call,
    linears=2,
    adds_input=True,
    has_gate=True,
    norm_alone={"add_input": False},
    equivalents=(),
)
_LINEAR = Operation(
    make_linear_call,
    ("bias", "residual", "transposed"),
    NO_NORM_PATHS,
    has_norm=False,
    norm_alone=None,
)
_WITHOUT_KERNELS = (attention.CPU, attention.OPERATOR, attention.UNFUSED)
_GDPA = Attention(
    partial(attention.make_call, block={}),
    paths=[*_WITHOUT_KERNELS, attention.FUSED, attention.PORTABLE],
    norm_alone=None,
)
_FLASH_NORM_ATTENTION = Attention(
    paths=[*_WITHOUT_KERNELS, *attention.TRANSPORTS, attention.PORTABLE],
    norm_alone={"outer_residual": False},
)
OPERATIONS = {
    "norm": Operation(
        make_norm_call, _all_but("bias", "post_residual", "transposed"), NORM_PATHS, linears=0
    ),
    "linear_norm": Operation(make_call, OPTIONS, PATHS),
    "linear_norm_branched": Operation(
        make_branch_call,
        ("residual", "norm_weight", "return_sum", "zero_centered"),
        norm_alone=None,
    ),
    "norm_linear": _NORM_LINEAR,
    "norm_linear_regrouped": replace(_NORM_LINEAR, rows=300),
    "norm_linear_heads": Operation(
        make_one_head_call,
        ("bias", "norm_weight"),
        (CPU, UNFUSED),
        norm_is_first=True,
        norm_alone=None,
    ),
    "linear_norm_linear": _LINEAR_NORM_LINEAR,
    "linear_norm_linear_regrouped": replace(_LINEAR_NORM_LINEAR, rows=300),
    "norm_mlp": _NORM_MLP,
    "gated_norm_mlp_regrouped": replace(
        _NORM_MLP, maker=partial(make_norm_mlp_call, gated=True), rows=300
    ),
    "mlp_norm": replace(_LINEAR_NORM_LINEAR, maker=make_mlp_norm_call, has_gate=True),
    "sandwich_mlp": replace(
        _NORM_MLP,
        maker=make_sandwich_mlp_call,
        paths=(CPU, UNFUSED, FUSED),
        norm_alone=None,
        rows=300,
    ),
    "linear": _LINEAR,
    "linear_activation": replace(_LINEAR, options=("bias", "transposed"), has_activation=True),
    "mlp": replace(
        _LINEAR,
        maker=make_mlp_call,
        linears=2,
        has_activation=True,
        has_gate=True,
        has_own_output_width=True,
    ),
    "linear_norm_backward": Operation(
        make_backward_call, (*BACKWARD_OPTIONS, "transposed"), PATHS, "grad_output", norm_alone=None
    ),
    "gdpa": _GDPA,
    "gdpa_long_keys": _with_long_keys(_GDPA),
    "flash_norm_attention": _FLASH_NORM_ATTENTION,
    "flash_norm_attention_long_keys": _with_long_keys(_FLASH_NORM_ATTENTION),
}

LINEAR = [name for name, each in OPERATIONS.items() if each.input == "x"]
# One name for each function of an `x`, and two for `linear`, whose options exclude each other.
FUNCTIONS = [name for name in LINEAR if not name.endswith(("_regrouped", "_branched", "_heads"))]
WITH_NORMS = [name for name in FUNCTIONS if OPERATIONS[name].has_norm]
WITHOUT_NORMS = [name for name in FUNCTIONS if name not in WITH_NORMS]
# The gradient of `x` depends on `x`, given an activation where the operation takes one.
CURVED = [name for name in LINEAR if name != "linear"]
TWO_LINEARS = [name for name in FUNCTIONS if OPERATIONS[name].linears == 2]
MLPS = [name for name in FUNCTIONS if OPERATIONS[name].has_gate]
ATTENTION = [name for name, each in OPERATIONS.items() if each.input == "q"]
SHORT_KEYS = [name for name in ATTENTION if not name.endswith("_long_keys")]
ATTENTION_WITH_NORMS = [name for name in ATTENTION if OPERATIONS[name].norm_alone is not None]
