"""Calls with too few work tiles for the long-KV kernels."""

import pytest
import torch

from support.attention import (
    AFFINE,
    BAD_OFFSETS,
    BLOCK,
    LONG_KEYS,
    ORDERED,
    SPREAD,
    assert_does_no_harm,
    make_call,
    on_paths,
)
from support.attention_long_keys import check, either_kind, either_size, in_blocks, merges_in
from support.gradients import subsets

# In each, some sequences are too short for every split to get a share.
LONG_KEYS_ONLY = {
    "dense": {"dense": (2, 140), "keys": 6100},
    "jagged": {"lengths": (3, 200, 0, 70), "keys": (21000, 3300, 9, 0), "padding": (3, 70)},
}
LONG_QUERIES_ONLY = {
    "dense": {"dense": (2, 3000), "keys": 650},
    "jagged": {"lengths": (7000, 70, 0, 900), "keys": (300, 140, 9, 0), "padding": (3, 70)},
}
OPTIONS = {
    "gdpa": {"block": {}},
    "causal": {"block": {}, "causal": True, "dtype": torch.float16},
    "groups": {"block": {}, "heads": 6, "key_heads": 1},
    "dropout": {"block": {}, "dropout": 0.3},
    "narrow": {"block": {}, "size": 40},
    "block": {"block": BLOCK, "affine": AFFINE},
    "residuals": {"pre_norm": None, "post_norm": None},
}
each_option = pytest.mark.parametrize("name", OPTIONS)
each_layout = pytest.mark.parametrize("layout", ["dense", "jagged"])
pytestmark = pytest.mark.usefixtures("known_seed")


def with_keys(path, keys):
    return pytest.param(*path.values, keys, marks=path.marks, id=f"{path.id}-{keys}")


def check_forward_splits(path, call):
    assert merges_in(lambda: path.run(call)) == 1
    check(path, call)


def check_backward_splits(path, call, wanted="qkv"):
    merges = merges_in(lambda: path.step(call, call["q"], wanted))
    assert merges - merges_in(lambda: path.run(call)) == len(set(wanted) & set("kv"))
    check(path, call, (*wanted, *AFFINE))


@on_paths(LONG_KEYS)
@either_kind
@either_size
@each_layout
@each_option
def test_long_keys_are_split_going_forward(path, activation, size, layout, name):
    settings = LONG_KEYS_ONLY[layout] | {"size": size, "activation": activation} | OPTIONS[name]
    check_forward_splits(path, make_call("cuda", **settings))


@on_paths(LONG_KEYS, ORDERED)
@either_kind
@either_size
@each_layout
@each_option
def test_long_queries_are_split_going_backward(path, activation, size, layout, name):
    settings = LONG_QUERIES_ONLY[layout] | {"size": size, "activation": activation} | OPTIONS[name]
    check_backward_splits(path, make_call("cuda", **settings))


@on_paths(LONG_KEYS, ORDERED)
@either_kind
@pytest.mark.parametrize("options", [{"causal": True}, {"window": (300, 70)}], ids=str)
def test_the_heads_that_share_their_keys_are_split(path, activation, options):
    shape = {"dense": (1, 1100), "keys": 1100, "heads": 12, "key_heads": 1}
    check_backward_splits(
        path, make_call("cuda", **shape, **options, block={}, activation=activation)
    )


@on_paths(LONG_KEYS, ORDERED)
@either_size
def test_splits_skip_what_a_boolean_mask_hides(path, size):
    options = {"block": {}, "activation": "softmax", "key_heads": 1, "size": size}
    for shapes, check_splits in [
        (LONG_KEYS_ONLY, check_forward_splits),
        (LONG_QUERIES_ONLY, check_backward_splits),
    ]:
        shape = shapes["dense"]
        mask = in_blocks(shape["dense"][1], shape["keys"])
        check_splits(path, make_call("cuda", **shape, **options, mask=mask))


@on_paths(LONG_KEYS)
@pytest.mark.parametrize("wanted", subsets("qkv"), ids="+".join)
def test_only_the_wanted_gradients_are_merged(path, wanted):
    call = make_call("cuda", **LONG_QUERIES_ONLY["dense"], block={}, activation="softmax")
    check_backward_splits(path, call, wanted)


@on_paths(ORDERED)
@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window": (300, 70)}, None], ids=str)
def test_splits_keep_a_fixed_order_of_additions(path, options):
    options = {"mask": in_blocks(1500, 1500)} if options is None else options
    shape = {"dense": (2, 1500), "keys": 1500, "heads": 4, "key_heads": 1, "size": 64}
    call = make_call("cuda", **shape, **options, block={}, activation="softmax")
    check_backward_splits(path, call)
    path.assert_gradients_repeat(call, times=20)


@pytest.mark.parametrize(
    ("path", "keys"), [with_keys(LONG_KEYS, 4100), with_keys(SPREAD, 4100), with_keys(SPREAD, 1025)]
)
@pytest.mark.parametrize("value", [100, 12288, 30720, -60000])
def test_unequal_splits_of_equal_scores_give_the_mean_however_large(path, keys, dtype, value):
    call = make_call("cuda", dense=(1, 70), keys=keys, dtype=dtype, block={}, activation="softmax")
    call["q"].zero_()[:, ::3, :, 0] = abs(value)
    call["k"].zero_()[..., 0] = value
    call["v"] += torch.linspace(-1, 1, keys, device="cuda")[:, None, None]
    mean = call["v"].double().mean(1, keepdim=True).expand_as(call["q"])
    assert merges_in(lambda: path.run(call)) == 1
    assert (path.run(call)[0] - mean).norm() < torch.finfo(dtype).eps * mean.norm()


@on_paths(LONG_KEYS, ORDERED, SPREAD)
@pytest.mark.parametrize("offsets", BAD_OFFSETS, ids=str)
@pytest.mark.parametrize("name", ["cu_seqlens_q", "cu_seqlens_k"])
def test_bad_offsets_do_the_splits_no_harm(path, offsets, name):
    shapes = [((80, 80), (9000, 80)), ((80, 4200), (80, 80))]
    if path.name == "portable":  # Only these kernels split both sides of this call.
        shapes.append(((80, 2200), (2200, 80)))
    for lengths, keys in shapes:
        call = make_call("cuda", lengths, keys=keys, activation="softmax", affine=AFFINE)
        assert merges_in(lambda call=call: path.step(call, call["q"])) > 0
        assert_does_no_harm(path, call, [name], offsets)
        check(path, call)
