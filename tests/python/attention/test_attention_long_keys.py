"""The values and the gradients of the long-KV kernels."""

from itertools import product

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from support.attention import (
    AFFINE,
    BLOCK,
    LONG_KEYS,
    OPERATOR,
    ORDERED,
    PORTABLE,
    make_call,
    on_paths,
)
from support.attention_long_keys import EDGES, JAGGED, check, either_kind, either_size, of_the_loop
from support.attention_loop import exact
from support.baselines import ACTIVATIONS, assert_accurate
from support.calls import map_tensors
from support.gradients import subsets

long_keys = on_paths(LONG_KEYS, PORTABLE)
with_the_operator = on_paths(OPERATOR, LONG_KEYS, PORTABLE)

WHOLE_BLOCK = {"block": BLOCK, "affine": AFFINE}
SMOKE = {
    "one_tile": {"dense": (1, 128), "keys": 128, "heads": 1, "block": {}},
    "many_tiles": {"dense": (2, 256), "keys": 384, "block": {}},
    "softmax": {"dense": (2, 256), "keys": 384, "block": {}, "activation": "softmax"},
    "size_64": {"dense": (2, 200), "keys": 300, "block": {}, "size": 64},
    "causal": {"dense": (2, 300), "keys": 300, "block": {}, "causal": True},
    "jagged": JAGGED | {"block": {}},
    "block": {"dense": (2, 256), "keys": 384} | WHOLE_BLOCK,
    "everything": JAGGED
    | WHOLE_BLOCK
    | {"activation": "softmax", "window": (150, 20), "heads": 4, "key_heads": 2, "size": 64},
}
LAYOUTS = {
    "dense": {"dense": (2, 330), "keys": 200},
    "packed_q": JAGGED | {"keys": 200},
    "jagged_keys": JAGGED | {"dense": (5, 150)},
    "both_jagged": JAGGED,
    "shared_q": {"dense": (3, 150), "shares_q": True, "keys": 300},
    "shared_q_jagged_keys": JAGGED | {"dense": (5, 150), "shares_q": True},
}


@with_the_operator
@pytest.mark.parametrize("name", SMOKE)
def test_smoke_forward(path, name):
    path.check(make_call(path.device, **SMOKE[name]))


@with_the_operator
@pytest.mark.parametrize("name", SMOKE)
def test_smoke_gradients(path, name):
    check(path, make_call(path.device, **SMOKE[name]))


@long_keys
@either_kind
@pytest.mark.parametrize(
    "options",
    [
        {"block": {}, "dtype": torch.float16},
        {"block": {}, "dtype": torch.float16, "causal": True, "size": 64},
        WHOLE_BLOCK | {"size": 64},
        WHOLE_BLOCK | {"causal": True},
    ],
    ids=["gdpa", "causal_gdpa", "block", "causal_block"],
)
def test_every_pair_of_lengths_around_the_tile_edges(path, activation, options):
    lengths, keys = zip(*product(EDGES, EDGES), strict=True)
    call = make_call(path.device, lengths, keys=keys, activation=activation, **options)
    check(path, call, as_a_whole=False)


@long_keys
@either_kind
@pytest.mark.parametrize(
    "window",
    [(0, 0), (1, 63), (63, 1), (64, 65), (65, 64), (127, 128), (128, 129), (129, 127), (256, -1)],
    ids=str,
)
def test_windows_around_the_tile_edges(path, activation, window):
    """In fp16, one key too many or too few stands well above the roundings."""
    shape = {"lengths": (385, 129, 520, 64), "keys": (385, 520, 257, 1), "dtype": torch.float16}
    call = make_call(path.device, **shape, size=64, block={}, activation=activation, window=window)
    if activation == "softmax" and window == (0, 0):  # The gradients of q and k are only noise.
        check(path, call, ["v"])
    else:
        check(path, call, as_a_whole=False)


@long_keys
@pytest.mark.parametrize("activation", [*ACTIVATIONS, "softmax"])
@either_size
def test_each_activation_and_softmax_at_each_head_size(path, dtype, activation, size):
    shape = {"lengths": (200, 330), "keys": (150, 70), "size": size, "dtype": dtype}
    # Each size meets each dtype, both with and without the norms and a mask.
    is_plain = (size == 64) == (dtype == torch.float16)
    options = {"block": {}} if is_plain else WHOLE_BLOCK | {"window": (100, 200)}
    check(path, make_call(path.device, **shape, **options, activation=activation))


@long_keys
@either_kind
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("mask", [{}, {"causal": True}, {"window": (70, 30)}], ids=str)
def test_every_layout_and_mask_in_the_long_kv_kernels(path, activation, layout, mask):
    options = LAYOUTS[layout] | WHOLE_BLOCK | mask
    check(path, make_call(path.device, heads=4, key_heads=2, activation=activation, **options))


@on_paths(LONG_KEYS, ORDERED, PORTABLE)
@pytest.mark.parametrize(
    ("heads", "key_heads", "size", "activation"),
    [
        (1, 1, 64, "softmax"),
        (1, 1, 128, "silu"),
        (3, 3, 64, "silu"),
        (3, 1, 128, "softmax"),
        (17, 17, 128, "silu"),
        (17, 1, 64, "softmax"),
        (32, 8, 128, "softmax"),
        (33, 33, 64, "silu"),
        # With more heads than a quarter of the SMs, the norms run apart.
        (40, 8, 128, "softmax"),
        (40, 40, 64, "silu"),
    ],
)
def test_many_and_grouped_heads(path, heads, key_heads, size, activation):
    shape = JAGGED | {"heads": heads, "key_heads": key_heads, "size": size}
    check(path, make_call(path.device, **shape, **WHOLE_BLOCK, activation=activation))


@long_keys
@either_kind
def test_more_heads_than_sms_without_a_norm(path, activation):
    options = {"heads": 150, "size": 64, "pre_norm": None, "post_norm": None}
    check(path, make_call(path.device, dense=(1, 130), keys=140, activation=activation, **options))


@long_keys
@either_kind
@pytest.mark.parametrize("pre_norm", ["layer", "rms", None])
@pytest.mark.parametrize("post_norm", ["rms", None])
def test_each_norm_and_residual_with_long_keys(path, activation, pre_norm, post_norm):
    for residuals in product([False, True], repeat=2):
        block = dict(zip(BLOCK, (pre_norm, post_norm, *residuals), strict=True))
        shape = {"dense": (2, 150), "keys": 200, "heads": 3}
        check(path, make_call(path.device, **shape, block=block, activation=activation))


@long_keys
@pytest.mark.parametrize("affine", subsets(AFFINE), ids="+".join)
@pytest.mark.parametrize(
    "options",
    [{"size": 64}, {"affine_dtype": torch.float32, "pre_norm": "rms", "activation": "softmax"}],
    ids=["half", "fp32"],
)
def test_each_subset_of_the_affine_parameters_with_long_keys(path, affine, options):
    check(path, make_call(path.device, dense=(2, 150), keys=200, heads=3, affine=affine, **options))


@long_keys
@either_kind
@pytest.mark.parametrize("options", [{"block": {}}, WHOLE_BLOCK], ids=["gdpa", "block"])
def test_every_subset_of_the_gradients_with_long_keys(path, activation, options):
    call = make_call(path.device, **JAGGED, **options, activation=activation, key_heads=1)
    names = ["q", "k", "v", *options.get("affine", ())]
    upstream = path.upstream_for(call)
    _, *truths = of_the_loop(map_tensors(torch.Tensor.double, call), upstream, names)
    _, *baselines = of_the_loop(call, upstream, names)
    for wanted in subsets(names):
        expected = ([each[names.index(name)] for name in wanted] for each in (truths, baselines))
        assert_accurate(path.gradients(call, upstream, wanted), *expected)


@with_the_operator
@either_kind
@pytest.mark.parametrize("scale", [0, -0.125])
def test_a_scale_of_zero_or_less_does_not_undo_the_mask(path, activation, scale):
    options = {"activation": activation, "scale": scale, "window": (200, 10), "block": {}}
    check(path, make_call(path.device, **JAGGED, size=64, **options))


@with_the_operator
@pytest.mark.parametrize(
    ("first", "last"),
    [(-150, 150), (0, 20), (150, -150), (-300, -300), (300, 300)],
    ids=["rising", "creeping", "falling", "low", "high"],
)
@pytest.mark.parametrize("mask", [{"causal": True}, {"scale": -0.125}], ids=str)
def test_softmax_with_scores_whose_exponentials_leave_fp32(path, first, last, mask):
    options = {"size": 64, "dtype": torch.float16, "block": {}, "activation": "softmax"}
    call = make_call(path.device, dense=(1, 300), keys=520, **options, **mask)
    call["q"][..., 0] = 16
    call["k"][..., 0] = torch.linspace(first, last, 520, device=path.device)[:, None] / 2
    check(path, call)
    # The loop rounds its scores, so here it is too easy to match.
    (output,), (truth,) = path.run(call), exact(call)
    assert (output - truth).norm() < torch.finfo(torch.float16).eps * truth.norm()


@with_the_operator
@pytest.mark.parametrize("value", [100, 12288, 30720, -60000])
def test_softmax_of_equal_scores_is_the_mean_however_large(path, dtype, value):
    options = {"dtype": dtype, "block": {}, "activation": "softmax"}
    call = make_call(path.device, dense=(1, 70), keys=256, **options)
    call["q"].zero_()[:, ::3, :, 0] = abs(value)
    call["k"].zero_()[..., 0] = value
    mean = call["v"].double().mean(1, keepdim=True).expand_as(call["q"])
    assert (path.run(call)[0] - mean).norm() < torch.finfo(dtype).eps * mean.norm()


@with_the_operator
def test_softmax_that_is_nearly_one_hot(path, dtype):
    options = {"dtype": dtype, "block": {}, "activation": "softmax", "scale": 4}
    check(path, make_call(path.device, dense=(2, 200), keys=385, size=64, **options))


@with_the_operator
@pytest.mark.parametrize(
    "options",
    [
        {"keys": 700},
        {"keys": 513, "causal": True, "dtype": torch.float16},
        {"keys": 513, "causal": True, "size": 64, "heads": 4, "key_heads": 2},
        {"keys": 256, "size": 64, "dtype": torch.float16},
    ],
    ids=str,
)
def test_softmax_is_as_accurate_as_pytorchs_fused_attention(path, options):
    call = make_call(path.device, dense=(2, 513), block={}, activation="softmax", **options)

    def pytorchs(call):
        q, k, v = (call[name].transpose(1, 2) for name in "qkv")
        flags = {"is_causal": "causal" in call, "enable_gqa": "key_heads" in options}
        return (F.scaled_dot_product_attention(q, k, v, **flags).transpose(1, 2),)

    upstream = path.upstream_for(call)
    output, grads = path.step(call, upstream)
    truths = of_the_loop(map_tensors(torch.Tensor.double, call), upstream, "qkv")
    assert_accurate([output, *grads], truths, of_the_loop(call, upstream, "qkv", pytorchs))


@on_paths(LONG_KEYS, ORDERED, PORTABLE)
def test_random_calls_with_long_keys_and_masks(path):
    length = st.sampled_from([0, *EDGES]) | st.integers(0, 400)
    side = st.sampled_from([-1, *EDGES]) | st.integers(8, 300)

    @settings(max_examples=25)
    @given(
        pairs=st.lists(st.tuples(length, length), max_size=4),
        padding=st.tuples(st.integers(0, 140), st.integers(0, 140)),
        key_heads=st.integers(1, 3),
        group=st.integers(1, 3),
        size=st.sampled_from([64, 128]),
        dtype=st.sampled_from([torch.bfloat16, torch.float16]),
        activation=st.just("softmax") | st.sampled_from(list(ACTIVATIONS)),
        causal=st.booleans(),
        window=st.none() | st.tuples(side, side),
        pre_norm=st.sampled_from(["layer", "rms", None]),
        post_norm=st.sampled_from(["rms", None]),
        inner_residual=st.booleans(),
        outer_residual=st.booleans(),
        affine=st.sets(st.sampled_from(AFFINE)),
    )
    def check_one(pairs, group, affine, **options):
        torch.manual_seed(0)
        # The parameters' gradients need many tokens. And without the residual, the post-norm would
        # magnify the luck of a token that sees few keys.
        lengths, keys = zip(*pairs, (150, 170), strict=True)
        options["inner_residual"] |= options["post_norm"] is not None
        affine = [name for name in sorted(affine) if options[name.rpartition("_")[0]]]
        heads = group * options["key_heads"]
        call = make_call(path.device, lengths, keys=keys, heads=heads, affine=affine, **options)
        check(path, call, as_a_whole=False)

    check_one()
