"""Computes a call with plain PyTorch, and judges a result by that and by fp64."""

import torch
import torch.nn.functional as F

from support.calls import as_tuple, map_tensors, without

ACTIVATIONS = {
    None: lambda x: x,
    "relu": F.relu,
    "relu2": lambda x: F.relu(x) ** 2,
    "leaky_relu": F.leaky_relu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
    "hardswish": F.hardswish,
}
ERROR_ALLOWANCE = 1.5  # Times the error of unfused PyTorch in the same dtype.


def unfused_product(call):
    x, bias = call["x"], call.get("bias")
    return F.linear(x, call["weight"], None if bias is None else bias.to(x.dtype))


def unfused_linear(call):
    output = ACTIVATIONS[call.get("activation")](unfused_product(call))
    return (output + call["residual"] if "residual" in call else output,)


def unfused_pre_norm(call):
    """Like autocast, this rounds x and the bias to the weight's dtype."""
    weights = as_tuple(call["weight"])
    biases = as_tuple(call.get("bias", [None] * len(weights)))
    dtype = weights[0].dtype
    (normed,) = unfused(without(call, "weight", "activation"))
    return tuple(
        ACTIVATIONS[call["activation"]](
            F.linear(normed.to(dtype), weight, None if bias is None else bias.to(dtype))
        )
        for weight, bias in zip(weights, biases, strict=True)
    )


def unfused_linear_norm_linear(call):
    first = {name.removesuffix("1"): call[name] for name in call if name != "activation"}
    normed, *total = unfused(first)
    bias = call["bias2"].to(normed.dtype) if "bias2" in call else None
    return ACTIVATIONS[call["activation"]](F.linear(normed, call["weight2"], bias)), *total


def unfused_hidden(call):
    """An MLP's hidden tensor, its up projection, and its gate's if it has one."""
    x, dtype = call["x"], call["up_weight"].dtype
    if "add_input" in call or "post_norm_weight" in call:
        (x,) = unfused(without(call, "up_weight", "activation"))
    up, *gate = [
        projected(call, name, x.to(dtype)) for name in ("up", "gate") if f"{name}_weight" in call
    ]
    activation = ACTIVATIONS[call["activation"]]
    return activation(*gate) * up if gate else activation(up), up, *gate


def projected(call, name, x):
    bias = call.get(f"{name}_bias")
    return F.linear(x, call[f"{name}_weight"], None if bias is None else bias.to(x.dtype))


def unfused_mlp(call):
    output = projected(call, "down", unfused_hidden(call)[0])
    if "norm" not in call:
        return (output + call["residual"] if "residual" in call else output,)
    if "add_input" in call:
        return (output + call["x"] if call["add_input"] else output,)
    norm = without(call, "up_weight", "activation") | {"x": output}
    if "post_norm_weight" not in call:
        return unfused(norm)
    names = [name for name in ("norm_weight", "norm_bias") if f"post_{name}" in call]
    (normed,) = unfused(norm | {name: call[f"post_{name}"] for name in names})
    return (normed + call["x"],)


def unfused_backward(call):
    product = call["grad_output"] @ call["weight"]
    grad = product.to(call["rstd"].dtype)
    if "norm_weight" in call:
        grad = grad * (call["norm_weight"].to(grad.dtype) + call.get("zero_centered", False))
    correction = call["normalized"] * (grad * call["normalized"]).mean(-1, keepdim=True)
    if call["norm"] == "layer":
        correction += grad.mean(-1, keepdim=True)
    total = (grad - correction) * call["rstd"].reshape(*grad.shape[:-1], 1)
    return ((total + call.get("grad_sum", 0)).to(call.get("grad_sum", product).dtype),)


def rotated(heads, rope):
    """As `transformers` does it, with a value of each table for each column."""
    dim = rope.dim or heads.shape[-1]
    cos, sin = rope.cos, rope.sin
    if rope.positions is not None:
        cos, sin = cos[rope.positions.long()], sin[rope.positions.long()]
    elif cos.dim() == 2:
        cos, sin = (each[: heads.shape[-3] if heads.dim() > 2 else 1] for each in (cos, sin))
    if cos.shape[-1] != dim:
        cos, sin = (
            each.repeat_interleave(2, -1) if rope.interleaved else torch.cat([each, each], -1)
            for each in (cos, sin)
        )
    part = heads[..., :dim]
    if rope.interleaved:
        turned = torch.stack([-part[..., 1::2], part[..., ::2]], -1).flatten(-2)
    else:
        turned = torch.cat([-part[..., dim // 2 :], part[..., : dim // 2]], -1)
    result = (part * cos[..., None, :] + turned * sin[..., None, :]).view(part.shape)
    return torch.cat([result.to(heads.dtype), heads[..., dim:]], -1)


def unfused_heads(call):
    """Joins the projection's weights, and splits its product again."""
    suffix, size = "2" * ("weight2" in call), call["head_dim"]
    weights = as_tuple(call[f"weight{suffix}"])
    plain = without(call, "head_dim") | {f"weight{suffix}": torch.cat(weights)}
    if biases := as_tuple(call.get(f"bias{suffix}", ())):
        pairs = zip(weights, biases, strict=True)
        plain[f"bias{suffix}"] = torch.cat(
            [w.new_zeros(len(w)) if b is None else b for w, b in pairs]
        )
    product, *total = unfused(plain)
    counts = [len(weight) // size for weight in weights]
    if "num_heads" in call:
        counts = [*call["num_heads"], counts[0] - sum(call["num_heads"])]
    parts = list(product.unflatten(-1, (sum(counts), size)).split(counts, -2))
    for index, kind in enumerate("qk"[: len(parts)]):
        if "qk_norm" in call:
            affine = {f"norm_{name}": call.get(f"{kind}_{name}") for name in ("weight", "bias")}
            settings = {
                "norm": call["qk_norm"],
                "zero_centered": call.get("qk_zero_centered", False),
            }
            (parts[index],) = unfused({"x": parts[index], **affine, **settings})
        if "rope" in call:
            parts[index] = rotated(parts[index], call["rope"].rope)
    return *(each.flatten(-2) for each in parts), *total


def unfused(call):
    """What a user would write. Without a weight, it is the norm alone."""
    if "head_dim" in call:
        return unfused_heads(call)
    if "grad_output" in call:
        return unfused_backward(call)
    if "up_weight" in call:
        return unfused_mlp(call)
    if "norm" not in call:
        return unfused_linear(call)
    if "weight1" in call:
        return unfused_linear_norm_linear(call)
    if "activation" in call:
        return unfused_pre_norm(call)
    x, residual = call["x"], call.get("residual")
    total = unfused_product(call) if "weight" in call else x
    if "branch_norm" in call:
        shared = {name: call[name] for name in ("eps", "zero_centered") if name in call}
        own = {"norm": call["branch_norm"], "norm_weight": call["branch_norm_weight"]}
        total = unfused({"x": total, **own, **shared})[0] * call["branch_scale"]
    if residual is not None:
        total = total + residual
    wide = total.to(torch.promote_types(x.dtype, torch.float32))
    function = F.rms_norm if call["norm"] == "rms" else F.layer_norm
    output = function(wide, wide.shape[-1:], eps=call.get("eps", 1e-5))
    if (gain := call.get("norm_weight")) is not None:
        output = output * (gain.to(wide.dtype) + call.get("zero_centered", False))
    if (shift := call.get("norm_bias")) is not None:
        output = output + shift
    output = output.to(x.dtype)
    if (post_residual := call.get("post_residual")) is not None:
        output = (output + post_residual).to(x.dtype)
    return (output, total) if call.get("return_sum") else (output,)


def exact(call):
    return unfused(map_tensors(torch.Tensor.double, call))


def assert_accurate(results, exacts, baselines):
    """As a whole within the allowance of the baseline's error, and with no element far off."""
    for result, truth, baseline in zip(results, exacts, baselines, strict=True):
        assert (result.shape, result.dtype) == (baseline.shape, baseline.dtype)
        if result.numel() == 0:
            continue
        error, baseline_error = (result - truth).abs(), (baseline - truth).abs()
        # A few values can round luckily, and fp32 sums differ with their order.
        ulp = torch.finfo(result.dtype).eps
        luck = ulp if result.numel() < 1024 else 0
        slack = (luck + 1e-6) * truth.norm() + 1e-30
        assert error.norm() <= ERROR_ALLOWANCE * baseline_error.norm() + slack
        assert error.max() <= 2 * baseline_error.max() + (ulp + 1e-6) * truth.abs().max() + 1e-30


def assert_rounds_to(result, expected):
    """Every element is within one unit in the last place."""
    expected = torch.as_tensor(expected, device=result.device).double().expand(result.shape)
    torch.testing.assert_close(
        result.double(), expected, rtol=torch.finfo(result.dtype).eps, atol=0
    )


def assert_roughly_accurate(results, exacts, baselines, dtype, rows):
    """A wider bound than `assert_accurate`'s, for so many calls that some baseline will be lucky.

    `dtype` is the narrowest in the call. Terms that cancel leave their roundings, so a result
    counts as if each element were at least 1/16. This waits for the device only once.
    """
    ulp = max(torch.finfo(dtype).eps, 2**-17)  # Long fp32 sums differ with their order.
    measures = []
    for result, truth, baseline in zip(results, exacts, baselines, strict=True):
        assert (result.shape, result.dtype) == (baseline.shape, baseline.dtype)
        parts = torch.stack([result - truth, baseline - truth, truth.abs().clamp(min=1 / 16)])
        parts = F.pad(parts.reshape(3, -1), (0, 1))  # An empty tensor has no maximum.
        measures.append(torch.stack([parts.norm(dim=1), parts.abs().amax(dim=1)]))
    for index, (whole, worst) in enumerate(torch.stack(measures).tolist()):
        luck = 4 if rows < 16 or results[index].numel() < 256 else 1
        for kind, (error, usual, size), factor in [("norm", whole, 1), ("maximum", worst, 2)]:
            bound = factor * (2 * usual + luck * ulp * size)
            assert error <= bound < torch.inf, (
                f"in tensor {index} of shape {[*results[index].shape]}, the error's {kind} is"
                f" {error:.3g}; the baseline's is {usual:.3g}, and the bound {bound:.3g}"
            )
