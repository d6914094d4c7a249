"""Under autocast, `post_residual` and attention keep an fp32 residual stream in fp32."""

import itertools
import random

import pytest
import torch
import torch.nn.functional as F

import freenorm
from support import attention as attention_support
from support import paths
from support.attention import (
    AFFINE,
    BLOCK,
    CPU,
    FUSED,
    LONG_KEYS,
    OPERATOR,
    PORTABLE,
    UNFUSED,
    on_paths,
)
from support.attention_loop import unfused as unfused_attention
from support.baselines import ERROR_ALLOWANCE, unfused
from support.calls import VECTORS, explain, make_call, map_tensors, run, without
from support.gradients import TENSORS, results_and_gradients
from support.paths import Path, kernels_run, on_hopper

each_attention_path = on_paths(CPU, OPERATOR, UNFUSED, FUSED, LONG_KEYS, PORTABLE)


def assert_as_accurate_as_autocast(ours, theirs, call, stream, region, tensors):
    """In what the call adds to the `stream` and to its gradient, and in the other gradients."""
    device, wide = (
        call["x" if "x" in call else "q"].device.type,
        map_tensors(torch.Tensor.double, call),
    )
    upstream = [(0.5 + torch.randn_like(each)).to(region) for each in theirs(wide)]

    def in_region(function):
        return torch.autocast(device, region)(function)

    found = results_and_gradients(in_region(ours), call, upstream, tensors)
    usual = results_and_gradients(in_region(theirs), call, upstream, tensors)
    truths = results_and_gradients(theirs, wide, upstream, tensors)
    for index, (result, baseline, truth) in enumerate(zip(found, usual, truths, strict=True)):
        assert result.dtype == baseline.dtype
        slack = 2**-21 * truth.norm()
        assert (result - truth).norm() <= ERROR_ALLOWANCE * (baseline - truth).norm() + slack, index
    assert found[0].dtype == (torch.float32 if stream else region)


def sandwich(call):
    """What autocast does on a GPU, where a norm's output is fp32."""
    total = F.linear(call["x"], call["weight"], call.get("bias")) + call.get("residual", 0)
    rest = without(call, "weight", "bias", "residual")
    return unfused(rest | {"x": total.to(call["post_residual"].dtype)})


# The GEMM that writes an fp32 output has only two tiles.
FP32_OUTPUT_PATHS = [
    paths.CPU,
    paths.UNFUSED,
    on_hopper(Path("fused", (128, 192)), "wide_tile"),
    *(on_hopper(Path(name, (128, 128)), name) for name in ("cluster", "global")),
]


@pytest.mark.parametrize("path", FP32_OUTPUT_PATHS)
@pytest.mark.parametrize("options", [(), (*VECTORS, "zero_centered")], ids=["plain", "affine"])
def test_post_residual(path, norm, dtype, options):
    settings = {"norm": norm, "dtype": torch.float32, "options": (*options, "post_residual")}
    call = make_call(path.device, 300, 136, 392, **settings)
    call["post_residual"] *= 30
    call["post_residual"][3, 5] = 70000
    assert_as_accurate_as_autocast(path.run, sandwich, call, True, dtype, TENSORS)
    with torch.autocast(path.device, dtype):
        (training,) = path.run(call | {"x": call["x"].clone().requires_grad_()})
        assert torch.equal(path.run(call)[0], training)


def test_post_residual_beside_an_fp32_residual(device, dtype):
    options = (*VECTORS, "residual", "post_residual")
    call = make_call(device, 4096, 64, 256, norm="layer", dtype=torch.float32, options=options)
    call["residual"] *= 30
    assert_as_accurate_as_autocast(run, sandwich, call, True, dtype, TENSORS)


@pytest.mark.hopper
def test_a_large_post_residual_call_is_one_gemm():
    call = make_call("cuda", 65536, norm="rms", options=["post_residual"], fp32=["post_residual"])
    with torch.autocast("cuda", torch.bfloat16):
        assert explain(call).fused
        assert len(kernels_run(lambda: run(call))) == 1


@pytest.mark.parametrize("stream", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_only_autocast_promotes_the_result(device, dtype, stream):
    module = freenorm.nn.LinearNorm(64, 64, norm="rms", device=device, dtype=dtype)
    attention = freenorm.nn.FlashNormAttention(128, device=device)
    x = torch.randn(2, 5, 64, device=device)
    heads = torch.randn(2, 5, 1, 128, device=device)
    with torch.autocast(device, dtype):
        results = module(x, post_residual=x.to(stream)), attention(heads.to(stream), heads, heads)
    assert {each.dtype for each in results} == {torch.promote_types(dtype, stream)}
    assert module(x.to(dtype), post_residual=x).dtype == dtype


def attention_call(path, **settings):
    call = attention_support.make_call(path.device, dtype=torch.float32, **settings)
    call["q"] *= 30 if call["pre_norm"] else 1
    return call


def check_attention(path, call, dtype):
    has_residual = call["inner_residual"] or call["outer_residual"]

    def theirs(call):
        (output,) = unfused_attention(call)
        is_rounded = not has_residual and output.dtype != torch.float64
        return (output.to(dtype) if is_rounded else output,)

    tensors = attention_support.TENSORS
    assert_as_accurate_as_autocast(path.run, theirs, call, has_residual, dtype, tensors)


@each_attention_path
@pytest.mark.parametrize(
    ("pre_norm", "post_norm", "inner_residual", "outer_residual"),
    [*itertools.product(["layer", "rms", None], ["rms", None], [True, False], [True, False])],
)
def test_each_block_of_attention(path, pre_norm, post_norm, inner_residual, outer_residual):
    block = dict(zip(BLOCK, (pre_norm, post_norm, inner_residual, outer_residual), strict=True))
    affine = [name for name in AFFINE if block[name.rpartition("_")[0]]]
    call = attention_call(path, block=block, affine=affine, keys=40, padding=(3, 9))
    check_attention(path, call, torch.bfloat16)


@on_paths(OPERATOR, FUSED)
@pytest.mark.parametrize(
    "settings",
    [
        {"heads": 1, "size": 64},
        {"heads": 5, "activation": "softmax", "causal": True, "keys": (70, 3, 1, 130)},
        {"heads": 12, "key_heads": 3, "dense": (3, 33), "keys": 20},
        {"heads": 3, "dense": (4, 17), "shares_q": True, "keys": 20},
        {"heads": 64, "lengths": (5, 0, 9), "keys": 16},
    ],
    ids=str,
)
def test_shapes_of_attention(path, dtype, settings):
    check_attention(path, attention_call(path, affine=AFFINE, **settings), dtype)


@on_paths(OPERATOR, FUSED, PORTABLE)
@pytest.mark.random_cases(0.1)
def test_random_attention(path, seed):
    choose = random.Random(seed).choice
    block = {"pre_norm": choose(["layer", "rms", None]), "post_norm": choose(["rms", None])}
    settings = {
        "lengths": (choose([70, 200]), choose([0, 1, 129])),
        "keys": choose([40, 128, 300]),
        "heads": choose([2, 3]),
        "size": choose([64, 72, 128]),
        "activation": choose(["silu", "softmax"]),
        "affine": [name for name in AFFINE if block[name.rpartition("_")[0]] and choose([0, 1])],
        "outer_residual": choose([False, True]),
    }
    torch.manual_seed(seed)
    call = attention_call(path, **block, **settings)
    check_attention(path, call, choose([torch.bfloat16, torch.float16]))


@pytest.mark.hopper
def test_attention_over_many_rows_of_a_permuted_stream(dtype):
    path = attention_support.AttentionPath("fused")
    call = attention_call(path, dense=(9, 2100), affine=AFFINE)
    call["q"] = (call["q"] + 1000).transpose(1, 2).contiguous().transpose(1, 2)
    check_attention(path, call, dtype)


@each_attention_path
def test_attention_beyond_fp16s_range_and_beside_padding_of_nans(path):
    call = attention_call(path, affine=AFFINE, padding=(3, 9), eps=0.0)
    call["q"][7, 1, 5] = 70000
    upstream = torch.randn_like(call["q"])
    for tensor in (call["q"], upstream):
        tensor[:3] = tensor[-9:] = torch.nan
    with torch.autocast(path.device, torch.float16):
        output, grads = path.step(call, upstream)
    assert all(each.isfinite().all() for each in (output, *grads))
    assert not any(each[:3].any() or each[-9:].any() for each in (output, grads[0]))


@on_paths(OPERATOR, FUSED)
@pytest.mark.parametrize("wanted", attention_support.TENSORS)
def test_each_gradient_of_attention_alone(path, wanted):
    call = attention_call(path, affine=AFFINE)
    upstream = torch.randn_like(call["q"])
    with torch.autocast(path.device, torch.bfloat16):
        (alone,), together = (
            path.gradients(call, upstream, [wanted]),
            path.gradients(call, upstream),
        )
    assert torch.equal(alone, together[attention_support.TENSORS.index(wanted)])


@on_paths(OPERATOR, FUSED)
def test_attention_with_no_queries(path):
    call = attention_call(path, lengths=(0, 0), affine=AFFINE)
    with torch.autocast(path.device, torch.bfloat16):
        output, grads = path.step(call, call["q"])
    assert (output.shape, output.dtype) == (call["q"].shape, torch.float32)
    assert not any(grad.any() for grad in grads)


@on_paths(OPERATOR, FUSED)
def test_compiled_attention_keeps_the_stream(path):
    call = attention_call(path, affine=AFFINE, keys=20)
    backend = "inductor" if path.device == "cuda" else "aot_eager"
    compiled = torch.compile(run, fullgraph=True, backend=backend)
    torch.compiler.reset()
    with path.forced(), torch.autocast(path.device, torch.bfloat16):
        found, expected = (
            results_and_gradients(function, call, [call["q"]], attention_support.TENSORS)
            for function in (compiled, run)
        )
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
