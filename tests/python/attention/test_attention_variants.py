"""What softmax, masks, jagged keys and other shapes mean, at small sizes."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import freenorm
from support.attention import (
    AFFINE,
    BLOCK,
    CPU,
    FUSED,
    LONG_KEYS,
    OPERATOR,
    ORDERED,
    PORTABLE,
    UNFUSED,
    deterministic,
    make_call,
    nested,
    on_paths,
    upstream_for,
)
from support.attention_loop import exact
from support.baselines import ACTIVATIONS
from support.calls import without
from support.gradients import assert_equal, exact_gradients, gradients

as_pytorch = on_paths(CPU, UNFUSED)
everywhere = on_paths(CPU, OPERATOR, UNFUSED, ORDERED, PORTABLE)
either_kind = pytest.mark.parametrize("activation", ["silu", "softmax"])

LAYOUTS = {
    "dense": {"dense": (3, 20), "keys": 13},
    "packed_q": {"lengths": (9, 0, 1, 40), "keys": 13, "padding": (2, 3)},
    "jagged_keys": {"dense": (4, 11), "keys": (5, 0, 30, 11), "padding": (2, 3)},
    "both_jagged": {"lengths": (9, 4, 0, 40), "keys": (20, 0, 7, 11), "padding": (2, 3)},
    "shared_q": {"dense": (1, 11), "keys": (5, 0, 30, 11)},
}
MASKS = [
    {},
    {"causal": True},
    {"window": (3, 2)},
    {"window": (0, -1)},
    {"window": (-1, 4)},
    {"window": (5, 7), "causal": True},
]


@on_paths(CPU, OPERATOR, UNFUSED)
@either_kind
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("mask", MASKS, ids=str)
def test_every_layout_and_mask_with_grouped_heads(path, activation, layout, mask):
    options = LAYOUTS[layout] | mask | {"activation": activation, "affine": AFFINE}
    call = make_call(path.device, heads=6, key_heads=2, size=64, **options)
    path.check(call)
    path.check_gradients(call)


@as_pytorch
@pytest.mark.parametrize("causal", [False, True])
def test_softmax_is_pytorchs_attention(path, causal):
    q, k, v = torch.randn(3, 2, 4, 33, 16, dtype=torch.float64, device=path.device)
    output = freenorm.gdpa(
        *(each.transpose(1, 2) for each in (q, k, v)), activation="softmax", causal=causal
    )
    expected = F.scaled_dot_product_attention(q, k, v, is_causal=causal)
    torch.testing.assert_close(output.transpose(1, 2), expected)


@on_paths(CPU, OPERATOR, UNFUSED, LONG_KEYS, PORTABLE)
def test_a_causal_mask_is_aligned_to_the_bottom_right(path):
    def keys_seen(queries, keys, **mask):
        q, k = (torch.ones(1, rows, 1, 64, device=path.device).half() for rows in (queries, keys))
        (output,) = path.run({"q": q, "k": k, "v": k, "activation": None, "scale": 1 / 64} | mask)
        return output[0, :, 0, 0].tolist()

    assert keys_seen(2, 5, causal=True) == [4, 5]
    assert keys_seen(5, 2, causal=True) == [0, 0, 0, 1, 2]
    assert keys_seen(3, 5, window=(1, 1)) == [3, 3, 2]
    for side in (2**31 - 1, 2**32, 2**63 - 1, 2**63, 2**70):
        assert keys_seen(3, 5, window=(side, side)) == [5, 5, 5]


@as_pytorch
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_a_masked_pair_has_weight_zero_under_every_activation(path, activation):
    path.check(make_call(path.device, dense=(2, 9), keys=7, activation=activation, causal=True))


@as_pytorch
@pytest.mark.parametrize(
    "shape",
    [{"size": 1, "heads": 8}, {"size": 64}, {"size": 257}, {"keys": 129}, {"heads": 17}],
    ids=str,
)
def test_other_sizes(path, dtype, shape):
    path.check(make_call(path.device, (9, 0, 20), dtype=dtype, **{"keys": 9} | shape))


@everywhere
@either_kind
@pytest.mark.parametrize("keys", [0, (0, 0)], ids=["dense", "jagged"])
@pytest.mark.parametrize("dense", [(2, 5), None], ids=["dense_q", "packed_q"])
def test_no_keys_give_no_attention(path, activation, keys, dense):
    call = make_call(path.device, (3, 4), dense=dense, keys=keys, activation=activation)
    path.check(call)
    path.check_gradients(call)
    assert not path.run(without(call, *BLOCK))[0].any()


@on_paths(CPU, OPERATOR, UNFUSED, FUSED, LONG_KEYS, PORTABLE)
@pytest.mark.parametrize("batch", [0, 3])
def test_learned_queries_are_shared_by_the_batch(path, batch):
    call = make_call(path.device, dense=(batch, 70), shares_q=True, keys=5, affine=AFFINE)
    assert path.check(call).shape == (batch, 70, 2, 128)
    path.check_gradients(call)


@as_pytorch
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_wide_dtypes(path, dtype):
    call = make_call(path.device, keys=9, dtype=dtype, affine=AFFINE, affine_dtype=torch.float32)
    torch.testing.assert_close(path.run(call)[0], exact(call)[0].to(dtype), rtol=1e-5, atol=5e-5)


@everywhere
def test_a_loose_bound_on_the_keys_costs_no_memory(path):
    path.check(make_call(path.device, (4, 6), keys=(3, 9)) | {"max_seqlen_k": 2**40})


@everywhere
@either_kind
def test_nans_in_other_keys_reach_no_output_or_gradient(path, activation):
    call = make_call(path.device, (4, 6), keys=(3, 9), padding=(2, 3), activation=activation)
    call["max_seqlen_k"] = 20
    upstream = upstream_for(call)

    def of_the_first_sequence():
        grad_q, grad_k, grad_v = path.gradients(call, upstream)
        return path.run(call)[0][:6], grad_q[:6], grad_k[:5], grad_v[:5]

    clean = of_the_first_sequence()
    for name in "kv":
        call[name][:2] = call[name][5:] = torch.nan
    assert_equal(of_the_first_sequence(), clean)


@everywhere
@pytest.mark.parametrize("knows_longest", [False, True])
def test_nested_keys_and_values(path, knows_longest):
    call = make_call(path.device, **LAYOUTS["both_jagged"] | {"padding": (0, 0)}, causal=True)

    def run_nested(call):
        longest = {"max_seqlen": call["max_seqlen_k"]} if knows_longest else {}
        tensors = {name: nested(call[name], call["cu_seqlens_k"], **longest) for name in "kv"}
        tensors["q"] = nested(call["q"], call["cu_seqlens_q"])
        rest = without(call, "cu_seqlens_q", "cu_seqlens_k", *["max_seqlen_k"] * knows_longest)
        return (path.run(rest | tensors)[0].values(),)

    assert_equal(run_nested(call)[0], path.check(call))
    upstream = upstream_for(call)
    with deterministic(path.is_deterministic):
        grads = gradients(run_nested, call, [upstream], "qkv")
    assert_equal(grads, path.gradients(call, upstream))


@on_paths(CPU, OPERATOR, UNFUSED)
def test_random_calls_and_their_gradients_in_fp64(path):
    side = st.integers(-1, 6)

    @settings(max_examples=40)
    @given(
        pairs=st.lists(st.tuples(st.integers(0, 12), st.integers(0, 12)), min_size=1, max_size=5),
        padding=st.tuples(st.integers(0, 3), st.integers(0, 3)),
        key_heads=st.sampled_from([1, 2, 4]),
        activation=st.sampled_from(["softmax", "gelu", None]),
        scale=st.sampled_from([-0.5, 0.0, 0.3]),
        causal=st.booleans(),
        window=st.none() | st.tuples(side, side),
    )
    def check(pairs, **options):
        torch.manual_seed(0)
        lengths, keys = zip(*pairs, strict=True)
        shape = {"keys": keys, "heads": 4, "size": 64, "dtype": torch.float64}
        call = make_call(path.device, lengths, **shape, **options)
        torch.testing.assert_close(path.run(call), exact(call))
        upstream = torch.randn_like(call["q"])
        expected = exact_gradients(call, [upstream], "qkv", exact)
        torch.testing.assert_close(path.gradients(call, upstream), expected)

    check()
