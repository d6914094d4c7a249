"""Builds calls of the norms, of linear layers and their chains, and of `linear_norm_backward`."""

import torch

import freenorm
from support.calls import HEAD_VECTORS, Tables, make_call, make_pre_norm_call, without

BACKWARD_OPTIONS = ("norm_weight", "zero_centered", "grad_sum")


def make_norm_call(device, m, k, n, *, norm, options=(), **settings):
    """There is no K."""
    options = [name for name in options if (name, norm) != ("norm_bias", "rms")]
    call = make_call(device, m, 1, n, norm=norm, options=options, **settings)
    del call["weight"]
    return call | {"x": torch.randn(m, n, device=device).to(call["x"].dtype)}


def make_linear_call(device, m, k, n, *, norm=None, activation=None, **settings):
    """It ignores the `norm` that every operation is given."""
    call = make_call(device, m, k, n, norm=norm, **settings)
    return without(call, "norm") | {"activation": activation}


def make_call_with_product(device, *terms, norm, dtype=torch.bfloat16):
    """In this `linear_norm`, each product row is the sum of `terms`. It need not fit in 16 bits."""
    weight = torch.zeros(len(terms[0]), 256, device=device, dtype=dtype)
    weight[:, : len(terms)] = torch.stack(terms, dim=1)
    return {"x": weight.new_ones(128, 256), "weight": weight, "norm": norm}


def make_linear_norm_linear_call(device, m, k, n, p=None, *, activation=None, **settings):
    """The option "bias" gives both biases. P is N unless it is given."""
    call = make_call(device, m, k, n, **settings)
    second = make_call(device, 0, n, n if p is None else p, **settings)
    for name in ("weight", "bias"):
        if name in call:
            call[f"{name}1"], call[f"{name}2"] = call.pop(name), second[name]
    return call | {"activation": activation}


def _mlp(device, m, k, n, p, gated, settings):
    """The input and the linear layers. The option "bias" gives each of them one."""
    up = make_call(device, m, k, n, **settings)
    linears = {"up": up, "down": make_call(device, 0, n, p, **settings)}
    if gated:
        linears["gate"] = make_call(device, 0, k, n, **settings)
    return {"x": up["x"]} | {
        f"{name}_{role}": linear[role]
        for name, linear in linears.items()
        for role in ("weight", "bias")
        if role in linear
    }


def make_norm_mlp_call(device, m, k, n, *, gated=False, activation=None, **settings):
    norm = without(make_call(device, 0, 0, k, **settings), "weight", "bias")
    mlp = _mlp(device, m, k, n, k, gated, settings)
    return norm | mlp | {"activation": activation, "add_input": True}


def make_sandwich_mlp_call(device, m, k, n, *, options=(), **settings):
    """It always has a `post_norm_weight`, which tells it from the other MLPs."""
    call = make_norm_mlp_call(device, m, k, n, options=options, **settings)
    settings = without(settings, "gated", "activation")
    post = make_call(device, 0, 0, k, options=(*options, "norm_weight"), **settings)
    affine = {f"post_{name}": post[name] for name in ("norm_weight", "norm_bias") if name in post}
    return without(call, "add_input") | affine


def make_mlp_norm_call(device, m, k, n, p=None, *, gated=True, activation=None, **settings):
    """P is N unless it is given."""
    p = n if p is None else p
    norm = without(make_call(device, m, 0, p, **settings), "weight", "bias")
    return norm | _mlp(device, m, k, n, p, gated, settings) | {"activation": activation}


def make_mlp_call(device, m, k, n, p=None, *, norm=None, gated=False, **settings):
    """It ignores the `norm` that every operation is given."""
    call = make_mlp_norm_call(device, m, k, n, p, norm=norm, gated=gated, **settings)
    return without(call, "norm")


def make_branch_call(device, m, k, n, *, norm, **settings):
    """A `linear_norm` whose branch has a norm and a scale. block/ tests the other branches."""
    call = make_call(device, m, k, n, norm=norm, **settings)
    gain, scale = (0.75 + 0.25 * torch.randn(2, n)).to(call["x"]).unbind()
    return call | {"branch_norm": norm, "branch_norm_weight": gain, "branch_scale": scale.clone()}


def make_tables(device, *shape, dtype=torch.float32):
    """Cosines and sines."""
    angles = 6 * torch.rand(shape, device=device)
    return angles.cos().to(dtype), angles.sin().to(dtype)


def make_one_head_call(device, m, k, n, *, norm, **settings):
    """A `norm_linear` with one query head, which has a norm and is rotated alike in every row."""
    size = n + n % 2
    call = make_pre_norm_call(device, m, k, size, norm=norm, **settings)
    gain = (0.75 + 0.25 * torch.randn(size)).to(call["x"])
    rope = Tables(freenorm.RoPE(*make_tables(device, size // 2)))
    return call | {"head_dim": size, "qk_norm": norm, "q_weight": gain, "rope": rope}


def make_heads_call(
    device,
    tokens=(3, 48),
    k=72,
    size=64,
    *,
    function="linear",
    counts=(3, 2, 1),
    joined=False,
    qk_norm="rms",
    biases=False,
    rope=(),
    dtype=torch.bfloat16,
    fp32=False,
):
    """`rope` is None, or what differs from a table of the sequence that repeats along the batch.

    With `fp32`, the vectors have that dtype.
    """

    def normal(*shape, mean=0.0, std=1.0):
        values = torch.randn(shape, device=device) * std + mean
        return values if fp32 and len(shape) == 1 else values.to(dtype)

    widths = [sum(counts) * size] if joined else [count * size for count in counts]
    weights = [normal(width, k, std=max(k, 1) ** -0.5) for width in widths]
    layer = {"weight": weights} | (
        {"bias": [normal(it, std=0.5) for it in widths]} if biases else {}
    )
    if joined:
        layer = {name: each[0] for name, each in layer.items()} | {"num_heads": counts[:2]}
    call = {"x": normal(*tokens, k).to(dtype), "head_dim": size, "activation": None}
    if function != "linear":
        call |= {"norm": "rms", "norm_weight": normal(k, mean=1, std=0.25)}
    if function == "linear_norm_linear":
        layer = {name + "2" * (name != "num_heads"): each for name, each in layer.items()}
        call |= {"weight1": normal(k, k, std=k**-0.5), "residual": normal(*tokens, k)}
        call["return_sum"] = True
    if qk_norm is not None:
        names = [it for it in HEAD_VECTORS[: 4 if biases else 2] if len(counts) > 1 or it[0] == "q"]
        call |= {name: normal(size, mean=0.75, std=0.25) for name in names} | {"qk_norm": qk_norm}
    if rope is not None:
        fields = dict(rope)
        cos, sin = make_tables(device, *tokens[-1:], fields.get("dim", size) // 2)
        call["rope"] = Tables(freenorm.RoPE(**{"cos": cos, "sin": sin} | fields))
    return call | layer


def make_backward_call(
    device, m=128, k=256, n=256, *, norm, dtype=torch.bfloat16, options=(), fp32=()
):
    """The product has a mean, and correlates with `normalized`, so that both corrections count."""

    def normal(*shape):
        return torch.randn(shape, device=device)

    rows = normal(m, n)
    if norm == "layer":
        rows -= rows.mean(-1, keepdim=True)
    normalized = rows * (rows.square().mean(-1, keepdim=True) + 1e-5).rsqrt()
    weight = (normal(k, n) + 0.5 * normal(k, 1)) * max(n, 1) ** -0.5
    tensors = {
        "grad_output": normalized @ weight.T + normal(m, k),
        "weight": weight.T.contiguous().T if "transposed" in options else weight,
        "normalized": normalized,
    }
    if "norm_weight" in options:
        tensors["norm_weight"] = 0.75 + 0.5 * normal(n)
    if "grad_sum" in options:
        tensors["grad_sum"] = 0.5 + normal(m, n)
    call = {name: each if name in fp32 else each.to(dtype) for name, each in tensors.items()}
    rstd = (0.5 + torch.rand(m, device=device)).to(torch.promote_types(dtype, torch.float32))
    return call | {"rstd": rstd, "norm": norm, "zero_centered": "zero_centered" in options}
