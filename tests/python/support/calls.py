"""Builds calls and runs them.

A call is a dictionary of keyword arguments, whose names tell the function: see `function_of`.
"""

from dataclasses import dataclass

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import freenorm

VECTORS = ("bias", "norm_weight", "norm_bias")
MATRICES = ("residual", "post_residual")
EVERYTHING = (*VECTORS, *MATRICES, "return_sum")
HEAD_VECTORS = ("q_weight", "k_weight", "q_bias", "k_bias")  # The tensors of a `QKNorm`.


@dataclass
class Tables:
    """A call's `rope`. What maps a call's tensors does not look inside it."""

    rope: freenorm.RoPE


def function_of(call):
    if "x" in call and "norm" not in call:
        return freenorm.mlp if "up_weight" in call else freenorm.linear
    for name, function in [
        ("pre_norm", freenorm.flash_norm_attention),
        ("q", freenorm.gdpa),
        ("grad_output", freenorm.linear_norm_backward),
        ("weight1", freenorm.linear_norm_linear),
        ("add_input", freenorm.norm_mlp),
        ("post_norm_weight", freenorm.sandwich_mlp),
        ("up_weight", freenorm.mlp_norm),
        ("activation", freenorm.norm_linear),
        ("weight", freenorm.linear_norm),
    ]:
        if name in call:
            return function
    return freenorm.rms_norm if call["norm"] == "rms" else freenorm.layer_norm


def _with_records(call):
    """A call with heads has the fields of its `QKNorm` among its own, and the kind as `qk_norm`."""
    arguments = without(call, *HEAD_VECTORS, "qk_zero_centered")
    if "qk_norm" in call:
        arguments["qk_norm"] = freenorm.QKNorm(
            call["qk_norm"],
            *map(call.get, HEAD_VECTORS),
            zero_centered=call.get("qk_zero_centered", False),
        )
    return arguments | ({"rope": call["rope"].rope} if "rope" in call else {})


def arguments_of(call):
    if "head_dim" in call:
        return _with_records(call)
    if "weight" in call or "activation" in call or "q" in call:
        return call
    return {name.removeprefix("norm_"): call[name] for name in call if name != "norm"}


def run(call):
    """Heads are flattened, so that every result has rows."""
    results = as_tuple(function_of(call)(**arguments_of(call)))
    if "head_dim" not in call:
        return results
    return tuple(each.flatten(-2) if each.dim() > call["x"].dim() else each for each in results)


def explain(call):
    return freenorm.explain(function_of(call), **arguments_of(call))


def as_tuple(results):
    return tuple(results) if isinstance(results, tuple | list) else (results,)


def alt(n, device="cpu"):
    return 1.0 - 2 * (torch.arange(n, device=device) % 2)


def make_call(device, m=128, k=256, n=256, *, norm, dtype=torch.bfloat16, options=(), fp32=()):
    """`options` names what to switch on, and `fp32` which of those tensors to make fp32."""

    def normal(name, *shape, mean=0.0, std=1.0):
        values = torch.randn(shape, device=device) * std + mean
        return values if name in fp32 else values.to(dtype)

    call = {
        "x": normal("x", m, k),
        "weight": normal("weight", n, k, std=max(k, 1) ** -0.5),
        "norm": norm,
    }
    for name in options:
        if name in VECTORS:
            call[name] = normal(name, n, mean=0.75, std=0.5)
        elif name in MATRICES:
            call[name] = normal(name, m, n, mean=0.5)
        elif name == "transposed":
            call["weight"] = call["weight"].T.contiguous().T
        else:
            call[name] = True
    return call


def make_pre_norm_call(device, m=61, k=256, n=256, *, activation=None, **settings):
    """Like `make_call`, for `norm_linear`. A tuple for `n` gives a sequence of linears."""
    linears = [make_call(device, m, k, width, **settings) for width in as_tuple(n)]
    call = linears[0] | {"activation": activation}
    affine = make_call(device, 0, 0, k, **settings)
    call |= {name: affine[name] for name in ("norm_weight", "norm_bias") if name in affine}
    if isinstance(n, tuple):
        call |= {
            name: [each[name] for each in linears] for name in ("weight", "bias") if name in call
        }
    return call


def without(call, *names):
    return {name: value for name, value in call.items() if name not in names}


def folded(call):
    """A call of `norm_linear` with its parameters folded once."""
    names = ("weight", *VECTORS, "zero_centered")
    parameters = {name: call[name] for name in names if name in call}
    return without(call, *names) | {"weight": freenorm.fold(**parameters, norm=call["norm"])}


def map_tensors(function, call):
    return tree_map_only(torch.Tensor, function, call)


def every_tensor(call):
    return [each for each in tree_leaves(call) if isinstance(each, torch.Tensor)]


def misaligned(tensor):
    buffer = tensor.new_empty(tensor.numel() + 1)
    return buffer[1:].view(tensor.shape).copy_(tensor)
