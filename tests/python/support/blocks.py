"""Calls with the options of a real block, and the same blocks as a user would write them."""

from dataclasses import dataclass, replace

import pytest
import torch
import torch.nn.functional as F

import freenorm
from freenorm._calls.dropout import Dropout, draw_seed
from support.baselines import ERROR_ALLOWANCE, assert_accurate, assert_roughly_accurate
from support.calls import as_tuple, map_tensors
from support.gradients import results_and_gradients
from support.paths import CPU, FUSED, UNFUSED, CPUOperators, poison_free_memory

OPERATORS = pytest.param(CPUOperators("cpu"), id="cpu_operators")
PATHS = [CPU, OPERATORS, UNFUSED, FUSED]

SCALES = ("layer_scale", "drop_path", "gate", "token_scale")
AFFINES = ("sample_affine", "sample_weight", "sample_bias")
_BRANCH = ("dropout", *SCALES)
_SUM_THEN_NORM = (*_BRANCH, *AFFINES, "residual", "branch_norm", "return_sum")
# The features that each function has. A call has at most one of the scales and one of the affines.
FEATURES = {
    "rms_norm": (*_BRANCH, "sample_weight", "residual", "branch_norm", "return_sum", "return_fp32"),
    "layer_norm": (*_SUM_THEN_NORM, "return_fp32"),
    "linear_norm": (*_SUM_THEN_NORM, "return_fp32", "post_residual"),
    "linear_norm_linear": _SUM_THEN_NORM,
    "mlp_norm": (*_SUM_THEN_NORM, "return_fp32", "joined"),
    "linear": (*_BRANCH, "residual"),
    "mlp": (*_BRANCH, "residual", "joined"),
    "norm_linear": AFFINES,
    "norm_mlp": (*_BRANCH, *AFFINES, "joined"),
    "sandwich_mlp": (*_BRANCH, *AFFINES, "joined"),
}
NORMS_ALONE = ("rms_norm", "layer_norm")
NORM_FIRST = ("norm_linear", "norm_mlp", "sandwich_mlp")
WITH_A_BRANCH = [name for name in FEATURES if name != "norm_linear"]
EVERYTHING = (
    *("dropout", "gate", "sample_affine", "sample_weight", "residual", "branch_norm"),
    *("return_sum", "return_fp32", "joined"),
)
RATE = 0.25


def seed_generator(device):
    """`torch.manual_seed` would also record a traceback for each device that is not in use."""
    torch.cuda.manual_seed(7) if device.type == "cuda" else torch.default_generator.manual_seed(7)


@dataclass(frozen=True)
class Block:
    """A call of the function `name`. Under autocast, `dtype` is that of the region."""

    name: str
    call: dict
    dtype: torch.dtype
    is_autocast: bool = False

    @property
    def tensors(self):
        return [name for name, each in self.call.items() if torch.is_tensor(each)]

    def changed(self, **arguments):
        return replace(self, call=self.call | arguments)

    def _call(self, function, call):
        prefix = "norm_" if self.name in NORMS_ALONE else ""
        arguments = {name.removeprefix(prefix): each for name, each in call.items()}
        if prefix:
            del arguments["norm"]
        with torch.autocast(call["x"].device.type, self.dtype, enabled=self.is_autocast):
            return function(**arguments)

    def unseeded(self, call):
        return as_tuple(self._call(getattr(freenorm, self.name), call))

    def run(self, call):
        """Every run of a block drops the same elements."""
        seed_generator(call["x"].device)
        return self.unseeded(call)

    def explain(self):
        function = getattr(freenorm, self.name)
        return self._call(lambda **arguments: freenorm.explain(function, **arguments), self.call)

    def written_out(self, call):
        seed_generator(call["x"].device)
        dtype = torch.float64 if call["x"].dtype == torch.float64 else self.dtype
        return _WrittenOut(self.name, call, dtype, self.is_autocast).results()

    def upstream(self):
        """The results' gradients, exact and as they arrive.

        Under autocast, that of a 16-bit result comes from the next GEMM, with that GEMM's error.
        """
        pairs = []
        for result in self.written_out(self.call):
            grad = result + 0.5 + torch.randn_like(result)
            # A scale's gradient sums a whole sample, and must stay within fp16's range.
            unit = 1 / (8 + result.numel() // 5000) if self.dtype == torch.float16 else 1
            grad = unit * grad
            if not self.is_autocast or result.dtype != self.dtype:
                pairs.append((grad, grad))
                continue
            n = result.shape[-1]
            grad = grad + 0.1 * unit * torch.randn_like(grad, dtype=torch.float32)
            weight = torch.diag(1 + torch.rand(n)) + 0.3 * torch.randn(n, n) * n**-0.5
            weight = weight.to(grad.device)
            exact = grad.double() @ weight.double()
            pairs.append((exact, grad.to(self.dtype) @ weight.to(self.dtype)))
        return zip(*pairs, strict=True)

    def step(self, path, upstream, wanted=None, function=None):
        """The results, and then the `wanted` gradients."""
        if path.device == "cuda":
            assert self.explain().kernel != "PyTorch operators"
            poison_free_memory()
        with path.forced():
            wanted = self.tensors if wanted is None else wanted
            return results_and_gradients(function or self.run, self.call, upstream, wanted)

    def check(self, path, wanted=None, *, is_rough=False, function=None):
        """Judges a training step. `is_rough` allows for the luck of one among many baselines."""
        wanted = self.tensors if wanted is None else wanted
        exact, arriving = self.upstream()
        found = self.step(path, arriving, wanted, function)
        wide = map_tensors(torch.Tensor.double, self.call)
        truths = results_and_gradients(self.written_out, wide, exact, wanted)
        usual = results_and_gradients(self.written_out, self.call, arriving, wanted)
        names = [*(f"result {index}" for index in range(len(exact))), *wanted]
        rows = self.call["x"].shape[:-1].numel()
        for name, *tensors in zip(names, found, truths, usual, strict=True):
            try:
                _judge(*tensors, self.dtype, rows, is_rough)
            except AssertionError as error:
                raise AssertionError(f"{name} is off: {error}") from error


def _judge(found, truth, usual, dtype, rows, is_rough):
    """The largest of a vector's errors is a matter of luck, and so are all of a very short one."""
    if not is_rough and found.numel() >= 2048:
        assert_accurate([found], [truth], [usual])
        return
    assert_roughly_accurate([found], [truth], [usual], dtype, rows)
    if not is_rough and found.numel() >= 256:
        bound = ERROR_ALLOWANCE * (usual - truth).norm() + 1e-6 * truth.norm()
        assert (found - truth).norm() <= bound


@dataclass(frozen=True)
class _WrittenOut:
    """PyTorch's operators, with the casts that autocast would make on a GPU spelled out."""

    name: str
    call: dict
    dtype: torch.dtype
    is_autocast: bool

    def _norm(self, rows, kind, prefix):
        wide = rows.to(torch.promote_types(self.dtype, torch.float32))
        output = (F.rms_norm if kind == "rms" else F.layer_norm)(wide, wide.shape[-1:], eps=1e-5)
        if (gain := self.call.get(f"{prefix}_weight")) is not None:
            output = output * (gain.to(wide.dtype) + self.call.get("zero_centered", False))
        return output + self.call.get(f"{prefix}_bias", 0)

    def _stored(self, rows):
        return rows if self.is_autocast else rows.to(self.dtype)

    def _linear(self, rows, pattern="%s"):
        weight, bias = (self.call[pattern % role].to(self.dtype) for role in ("weight", "bias"))
        return F.linear(rows.to(self.dtype), weight, bias)

    def _term(self, rows):
        if "up_weight" not in self.call:
            pattern = "%s1" if "weight1" in self.call else "%s"
            return rows if self.name in NORMS_ALONE else self._linear(rows, pattern)
        up = self._linear(rows, "up_%s")
        if order := self.call.get("joined"):
            halves = dict(zip(order.split("_"), up.chunk(2, -1), strict=True))
            return self._linear(F.silu(halves["gate"]) * halves["up"], "down_%s")
        return self._linear(F.silu(up), "down_%s")

    def _branch(self, term):
        call = self.call
        if self.name == "sandwich_mlp":
            term = self._stored(self._norm(term, call["norm"], "post_norm"))
        if "branch_norm" in call:
            term = self._stored(self._norm(term, call["branch_norm"], "branch_norm"))
        if rate := call.get("dropout"):
            term = term * Dropout(rate, draw_seed(term.device)).is_kept(term.shape) / (1 - rate)
        return self._stored(term * call["branch_scale"]) if "branch_scale" in call else term

    def results(self):
        call, x = self.call, self.call["x"]
        is_norm_first = self.name in NORM_FIRST
        term = self._term(self._norm(x, call["norm"], "norm") if is_norm_first else x)
        if self.name == "norm_linear":
            return (term,)
        residual = x if is_norm_first else call.get("residual")
        total = self._branch(term) if residual is None else self._branch(term) + residual
        stream = total.to((term if residual is None else residual).dtype)
        if is_norm_first or "norm" not in call:
            return (stream,)
        wide = self._norm(total, call["norm"], "norm")
        output = wide.to(self.dtype)
        if "post_residual" in call:
            output = self._stored(wide) + call["post_residual"]
            wide = wide + call["post_residual"]
        output = self._linear(output, "%s2") if "weight2" in call else output
        return output, *[stream] * ("return_sum" in call), *[wide] * ("return_fp32" in call)


def _layers(name, features, k, n):
    """The input's width, and for each linear layer the pattern of its names and its shape."""
    width = n if name in (*NORMS_ALONE, *NORM_FIRST) else k
    if name in NORMS_ALONE:
        return width, {}
    if "mlp" in name:
        hidden = 2 * k if "joined" in features else k
        return width, {"up_%s": (hidden, width), "down_%s": (n, k)}
    if name == "linear_norm_linear":
        return width, {"%s1": (n, width), "%s2": (n, n)}
    return width, {"%s": (n, width)}


def make_block(
    name,
    device,
    features=EVERYTHING,
    *,
    rows=None,
    k=72,
    n=264,
    norm="layer",
    dtype=torch.bfloat16,
    is_autocast=False,
):
    """Leaves out the features that the function lacks. Under autocast, every tensor is fp32.

    On a GPU, the default `rows` make tiles that span samples, and a ragged last tile.
    """
    features = [each for each in features if each in FEATURES[name]]
    rows = rows or ((3, 200) if device == "cuda" else (3, 24))
    each_sample = (rows[0], *[1] * (len(rows) - 1))

    def normal(*shape, mean=0.0, std=1.0):
        values = torch.randn(shape, device=device) * std + mean
        return values if is_autocast else values.to(dtype)

    def parameter(*shape):
        return normal(*shape, mean=0.75, std=0.5)

    width, layers = _layers(name, features, k, n)
    call = {"x": normal(*rows, width)}
    for pattern, (outputs, inputs) in layers.items():
        call[pattern % "weight"] = normal(outputs, inputs, std=inputs**-0.5)
        call[pattern % "bias"] = parameter(outputs)
    if "mlp" in name:
        call["activation"] = "silu"
    if name not in ("linear", "mlp"):
        call["norm"] = name.removesuffix("_norm") if name in NORMS_ALONE else norm
        call |= {"norm_weight": parameter(n)} | (
            {} if name == "rms_norm" else {"norm_bias": parameter(n)}
        )
    if name == "sandwich_mlp":
        call |= {"post_norm_weight": parameter(n), "post_norm_bias": parameter(n)}
    shift, gain, gate = parameter(*each_sample, 3 * n).chunk(3, -1)  # As adaLN has them.
    arguments = {
        "dropout": lambda: {"dropout": RATE},
        "layer_scale": lambda: {"branch_scale": parameter(n)},
        "drop_path": lambda: {"branch_scale": parameter(*each_sample, 1)},
        "gate": lambda: {"branch_scale": gate},
        "token_scale": lambda: {"branch_scale": parameter(*rows, 1)},
        "sample_affine": lambda: {"norm_weight": gain, "norm_bias": shift, "zero_centered": True},
        "sample_weight": lambda: {"norm_weight": gain},
        "sample_bias": lambda: {"norm_bias": shift},
        "residual": lambda: {"residual": normal(*rows, n, mean=0.5)},
        "post_residual": lambda: {"post_residual": normal(*rows, n, mean=0.5)},
        "branch_norm": lambda: {
            "branch_norm": norm,
            "branch_norm_weight": parameter(n),
            "branch_norm_bias": parameter(n),
        },
        "joined": lambda: {"joined": "gate_up" if norm == "layer" else "up_gate"},
    }
    for feature in features:
        call |= arguments[feature]() if feature in arguments else {feature: True}
    return Block(name, call, dtype, is_autocast)
