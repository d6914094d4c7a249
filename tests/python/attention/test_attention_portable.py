"""What only the portable kernels have: the widest heads, splits, and a CTA with all the heads."""

from dataclasses import replace

import pytest
import torch

import freenorm
from freenorm._bench.memory import peak_bytes
from support.attention import (
    AFFINE,
    BLOCK,
    PORTABLE,
    SPREAD,
    AttentionPath,
    assert_gradients_match,
    make_call,
    on_paths,
    step,
)
from support.attention_long_keys import JAGGED, check, either_kind, in_blocks, merges_in
from support.calls import explain, run
from support.gradients import assert_equal, subsets
from support.paths import kernels_run

# Each side has a sequence that is long enough to split, and others whose splits are empty.
LONG_SIDES = {"lengths": (3, 5200, 0, 130, 1), "keys": (5400, 70, 9, 0, 1), "padding": (3, 70)}
WHOLE_BLOCK = {"block": BLOCK, "affine": AFFINE}
each_size = pytest.mark.parametrize("size", [64, 128, 256])


def assert_every_result_is_split(path, call):
    """Those are the output and the three gradients."""
    assert merges_in(lambda: path.step(call, call["q"])) == 4


@on_paths(PORTABLE)
@either_kind
@pytest.mark.parametrize("size", [136, 192, 200, 248, 256])
@pytest.mark.parametrize("options", [{"block": {}}, WHOLE_BLOCK], ids=["gdpa", "block"])
def test_heads_wider_than_128(path, size, activation, options, dtype):
    shape = JAGGED | {"heads": 4, "key_heads": 2, "size": size, "dtype": dtype}
    check(path, make_call("cuda", **shape, **options, activation=activation, window=(150, 20)))


@on_paths(PORTABLE, SPREAD)
@pytest.mark.parametrize("wanted", subsets("qkv"), ids="+".join)
def test_each_subset_of_the_gradients_of_the_widest_heads(path, wanted):
    call = make_call("cuda", dense=(1, 1100), keys=1200, size=256, block={}, activation="softmax")
    check(path, call, wanted)


@on_paths(SPREAD)
@either_kind
@each_size
@pytest.mark.parametrize(
    "options",
    [
        {"block": {}},
        {"block": {}, "causal": True, "key_heads": 1, "dtype": torch.float16},
        WHOLE_BLOCK,
        {"pre_norm": None, "post_norm": None},
    ],
    ids=["gdpa", "causal_groups", "block", "residuals"],
)
def test_a_long_side_is_split_in_every_pass(path, activation, size, options):
    pairs = {"lengths": (3, 2700), "keys": (2900, 70), "padding": (3, 70)}
    call = make_call("cuda", **pairs, size=size, activation=activation, **options)
    assert_every_result_is_split(path, call)
    check(path, call)


@on_paths(SPREAD)
@either_kind
def test_splits_with_nothing_to_do(path, activation):
    call = make_call("cuda", **LONG_SIDES, block={}, activation=activation)
    assert_every_result_is_split(path, call)
    check(path, call)


@on_paths(PORTABLE)
@either_kind
@each_size
@pytest.mark.parametrize("key_heads", [1, 4, 12])
def test_with_few_keys_a_cta_takes_four_heads(path, activation, size, key_heads):
    shape = {"dense": (6, 256), "heads": 12, "key_heads": key_heads, "keys": 40, "size": size}
    call = make_call("cuda", **shape, pre_norm=None, post_norm=None, activation=activation)
    with path.forced():
        assert f" {6 * 3 * (2 if size < 256 else 4)} CTAs" in explain(call).kernel
    check(path, call)


@on_paths(PORTABLE)
def test_without_a_post_norm_an_infinite_value_spoils_only_its_column(path):
    call = make_call("cuda", keys=40, post_norm=None)
    (clean,) = path.run(call)
    call["v"][:, 3, 1, 7] = torch.inf
    (output,) = path.run(call)
    assert not output[:, 1, 7].isfinite().any()
    output[:, 1, 7] = clean[:, 1, 7]
    assert_equal(output, clean)


@on_paths(SPREAD)
@each_size
def test_splits_with_a_boolean_mask(path, size):
    options = {"block": {}, "activation": "softmax", "key_heads": 1, "mask": in_blocks(1100, 1500)}
    call = make_call("cuda", dense=(2, 1100), keys=1500, size=size, **options)
    assert_every_result_is_split(path, call)
    check(path, call)


@on_paths(PORTABLE)
@pytest.mark.parametrize(("heads", "launches"), [(1, 1), (64, 1), (65, 4)])
def test_the_whole_block_is_one_kernel_up_to_64_heads(path, heads, launches):
    call = make_call("cuda", (300, 5, 500), keys=40, heads=heads, affine=AFFINE)
    with path.forced():
        assert len(kernels_run(lambda: run(call))) == launches
    path.check_training(call)


@on_paths(SPREAD)
def test_the_norms_of_a_few_tokens_run_apart(path):
    call = make_call("cuda", **JAGGED, heads=8, affine=AFFINE)
    with path.forced():
        assert "norms run as streaming kernels" in explain(call).reason
    check(path, call)


@pytest.mark.hopper
@either_kind
@pytest.mark.parametrize("names", [("portable", "fused"), ("fused", "portable")], ids=str)
def test_either_pass_may_be_hoppers(activation, names):
    call = make_call("cuda", keys=100, affine=AFFINE, padding=(3, 70), activation=activation)
    first = AttentionPath(names[0], sm_count=8)
    upstream = first.upstream_for(call)
    with replace(first, name=names[1]).forced(backward=True):
        grads = first.gradients(call, upstream)
    assert_gradients_match(grads, call, upstream)


@pytest.mark.gpu
def test_the_widest_heads_take_the_portable_kernels_unasked():
    call = make_call("cuda", **JAGGED, size=256)
    assert explain(call).kernel.startswith("portable attention")
    check(AttentionPath("fastest"), call)


@pytest.mark.gpu
def test_the_portable_context_holds_for_both_passes_and_then_ends():
    call = make_call("cuda", affine=AFFINE)
    upstream, before = torch.randn_like(call["q"]), explain(call)
    with freenorm.portable():
        kernels = kernels_run(lambda: step(call, upstream))
        assert_equal(step(call, upstream), step(call, upstream))
    for name in ("attention_forward", "key_gradients", "query_gradients"):
        assert any(f"portable_{name}" in kernel for kernel in kernels)
    assert explain(call) == before


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [8192, 32768])
@pytest.mark.parametrize("layout", ["dense", "packed"])
def test_long_causal_softmax_holds_no_scores(tokens, layout):
    shape = {"dense": (1, tokens), "keys": tokens}
    shape = shape if layout == "dense" else {"lengths": (tokens,), "keys": (tokens,)}
    call = make_call("cuda", **shape, size=96, block={}, activation="softmax", causal=True)
    upstream = torch.randn_like(call["q"])
    with freenorm.portable():
        step(call, upstream)
        # The scores would take at least 85 times as much as q.
        assert peak_bytes(lambda: step(call, upstream)) <= 14 * upstream.nbytes
