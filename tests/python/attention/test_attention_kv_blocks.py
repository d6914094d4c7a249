"""The short-KV backward kernel, with its norms, over more keys than one KV block has."""

import pytest
import torch

from support.attention import AFFINE, FUSED, LARGE_BATCH, TENSORS, TRANSPORTS, make_call, on_paths
from support.paths import kernels_run

MOST_KEYS = 384


def backward_kernels(path, call):
    kernels = kernels_run(lambda: path.step(call, call["q"]))
    return [name for name in kernels if "freenorm" in name and "_backward" in name]


def check(path, call, wanted=TENSORS):
    (kernel,) = backward_kernels(path, call)
    assert "short_attention_backward" in kernel
    path.check_gradients(call, wanted)


@on_paths(*TRANSPORTS)
@pytest.mark.parametrize("keys", [129, 200, 256, 257, MOST_KEYS])
@pytest.mark.parametrize("affine", [(), AFFINE], ids=["plain", "affine"])
def test_the_norms_run_inside_the_kernel(path, keys, affine):
    check(path, make_call("cuda", keys=keys, affine=affine, padding=(3, 70)))


@on_paths(FUSED)
@pytest.mark.parametrize("pre_norm", ["layer", "rms", None])
@pytest.mark.parametrize("post_norm", ["rms", None])
@pytest.mark.parametrize("inner", [False, True])
@pytest.mark.parametrize("outer", [False, True])
def test_each_residual_counts_once(path, pre_norm, post_norm, inner, outer):
    block = {"pre_norm": pre_norm, "post_norm": post_norm}
    residuals = {"inner_residual": inner, "outer_residual": outer}
    check(path, make_call("cuda", dense=(3, 200), keys=300, **block, **residuals))


@on_paths(*TRANSPORTS)
def test_a_sequence_that_many_ctas_share(path):
    call = make_call("cuda", **LARGE_BATCH, keys=300)
    check(path, call)
    path.assert_gradients_repeat(call, times=10)


@on_paths(FUSED)
@pytest.mark.parametrize("name", TENSORS)
def test_each_gradient_alone(path, name):
    check(path, make_call("cuda", keys=300, affine=AFFINE), [name])


@on_paths(FUSED)
@pytest.mark.parametrize(
    ("dtype", "keys"),
    [(torch.bfloat16, MOST_KEYS + 1), (torch.float16, 129), (torch.float16, MOST_KEYS)],
    ids=str,
)
@pytest.mark.parametrize("affine", [(), AFFINE], ids=["plain", "affine"])
def test_more_keys_take_the_long_kv_kernel(path, dtype, keys, affine):
    call = make_call("cuda", keys=keys, dtype=dtype, affine=affine, padding=(3, 70))
    assert any("long_attention_backward" in name for name in backward_kernels(path, call))
    path.check_gradients(call)


@on_paths(FUSED)
def test_parts_of_a_gradient_that_cancel_may_be_too_large_for_fp16(path):
    call = make_call(
        "cuda", dense=(2, 70), keys=128, dtype=torch.float16, block={}, activation=None
    )
    q, k, v = call["q"] / 256, call["k"] * 256, call["v"]
    upstream = 256 * torch.randn_like(q)
    (part,) = path.gradients(call | {"q": q, "k": k}, upstream, ["q"])
    assert part.isinf().any()
    both = {"q": q, "k": torch.cat([k, k], 1), "v": torch.cat([v, -v], 1)}
    (total,) = path.gradients(call | both, upstream, ["q"])
    assert total.abs().max() < 1
