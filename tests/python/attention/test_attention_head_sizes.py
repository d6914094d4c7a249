"""Heads that are narrower than the long-KV kernels' tiles."""

import pytest
import torch

from support.attention import AFFINE, BLOCK, LONG_KEYS, ORDERED, PORTABLE, make_call, on_paths, step
from support.attention_long_keys import JAGGED, check, either_kind


@on_paths(LONG_KEYS, PORTABLE)
@either_kind
@pytest.mark.parametrize("size", range(8, 129, 8))
def test_every_multiple_of_eight(path, size, activation):
    options = {"heads": 4, "key_heads": 2, "activation": activation, "causal": True}
    check(path, make_call("cuda", **JAGGED, block={}, size=size, **options))


@on_paths(LONG_KEYS, ORDERED, PORTABLE)
@pytest.mark.parametrize("size", [24, 72, 96])
@pytest.mark.parametrize(
    "block", [BLOCK, BLOCK | {"pre_norm": None, "post_norm": None}], ids=["norms", "residuals"]
)
def test_the_norms_count_the_true_width(path, size, block):
    affine = AFFINE if block["pre_norm"] else ()
    check(path, make_call("cuda", dense=(2, 200), heads=3, size=size, block=block, affine=affine))


@pytest.mark.hopper
@pytest.mark.parametrize("size", [40, 72])
def test_a_nan_stays_in_its_head(size):
    call = make_call("cuda", dense=(2, 200), heads=3, size=size, block={}, activation="softmax")
    upstream = torch.randn_like(call["q"])
    expected = step(call, upstream)
    for name in "qkv":
        call[name][:, :, 1] = torch.nan
    for found, clean in zip(step(call, upstream), expected, strict=True):
        torch.testing.assert_close(found[:, :, ::2], clean[:, :, ::2])
