"""Calls with few queries, as in decoding."""

import pytest
import torch

from support.attention import (
    AFFINE,
    BAD_OFFSETS,
    FUSED,
    LONG_KEYS,
    PORTABLE,
    SPREAD,
    assert_does_no_harm,
    captured,
    make_call,
    on_paths,
)
from support.attention_long_keys import EDGES, check, either_kind
from support.baselines import ACTIVATIONS
from support.calls import explain, run
from support.paths import kernels_run

# Planned for one SM, the keys are not split.
decoding = on_paths(FUSED, PORTABLE, SPREAD)


def check_decoding(path, call):
    assert any("decode_attention" in name for name in kernels_run(lambda: path.run(call)))
    check(path, call, as_a_whole=False)


@decoding
@either_kind
@pytest.mark.parametrize("queries", [1, 5, 16])
@pytest.mark.parametrize("size", [8, 64, 72, 128])
def test_any_queries_and_head_size(path, activation, queries, size, dtype):
    shape = {"dense": (2, queries), "keys": 1100, "heads": 3, "size": size, "dtype": dtype}
    check_decoding(path, make_call("cuda", **shape, block={}, activation=activation))


@decoding
@either_kind
@pytest.mark.parametrize(
    "mask", [{}, {"causal": True}, {"window": (700, 2)}, {"window": (3, 0)}], ids=str
)
def test_jagged_keys_around_the_edges(path, activation, mask):
    keys = (0, 15, 16, 17, *EDGES, 9000)
    shape = {"dense": (len(keys), 9), "keys": keys, "padding": (3, 70), "heads": 4, "key_heads": 2}
    check_decoding(path, make_call("cuda", **shape, **mask, block={}, activation=activation))


@on_paths(FUSED)
@pytest.mark.parametrize("activation", [*ACTIVATIONS, "softmax"])
@pytest.mark.parametrize("scale", [0.1, -0.1])
def test_each_activation(path, activation, scale):
    call = make_call("cuda", dense=(2, 7), keys=700, block={}, activation=activation, scale=scale)
    check_decoding(path, call)


@decoding
@pytest.mark.parametrize("queries", [1, 11])
@pytest.mark.parametrize("mask_heads", [1, 8])
def test_a_boolean_mask(path, queries, mask_heads):
    mask = torch.rand(3, mask_heads, queries, 3000, device="cuda") < 0.5
    mask[0, ..., 100:2000] = False
    mask[1] = False
    shape = {"dense": (3, queries), "keys": 3000, "heads": 8, "key_heads": 2}
    check_decoding(path, make_call("cuda", **shape, block={}, activation="softmax", mask=mask))


@decoding
@either_kind
def test_norms_and_residuals_run_around_the_kernel(path, activation):
    call = make_call("cuda", dense=(9, 16), keys=2000, affine=AFFINE, activation=activation)
    check_decoding(path, call)


@decoding
@pytest.mark.parametrize("offsets", BAD_OFFSETS, ids=str)
def test_bad_offsets_do_no_harm(path, offsets):
    call = make_call("cuda", dense=(2, 4), keys=(2200, 80), block={}, activation="softmax")
    assert_does_no_harm(path, call, ["cu_seqlens_k"], offsets)
    check_decoding(path, call)


@on_paths(FUSED)
def test_a_chain_of_calls_in_a_graph_sees_each_earlier_result(path):
    """Each launch may start before the one before it has ended."""
    call = make_call("cuda", dense=(2, 1), keys=9000, heads=8, key_heads=2, block={}, scale=0.01)

    def chained(between):
        q = call["q"]
        for _ in range(20):
            (q,) = run(call | {"q": q, "activation": "softmax"})
            between()
        return q

    with path.forced():
        expected = chained(torch.cuda.synchronize)
        graph, result = captured(lambda: chained(lambda: None))
    for _ in range(20):
        graph.replay()
        assert torch.equal(result, expected)


@on_paths(FUSED, LONG_KEYS, SPREAD)
@either_kind
@pytest.mark.parametrize("keys", [100, (4000, 0, 77)], ids=str)
@pytest.mark.parametrize(("heads", "key_heads"), [(8, 2), (7, 1), (260, 2)])
@pytest.mark.parametrize(
    "options",
    [
        {"block": {}, "causal": True},
        {"block": {}, "window": (90, 0)},
        {"block": {}, "shares_q": True, "size": 64},
        {"block": {}, "dropout": 0.3},
        {"pre_norm": None, "post_norm": None},
    ],
    ids=["causal", "window", "shared_q", "dropout", "residuals"],
)
def test_one_query_in_grouped_heads(path, activation, keys, heads, key_heads, options, known_seed):
    shape = {"dense": (3, 1), "keys": keys, "heads": heads, "key_heads": key_heads}
    check(path, make_call("cuda", **shape, **options, activation=activation), as_a_whole=False)


@on_paths(FUSED)
def test_one_query_reads_each_head_of_keys_once(path):
    call = make_call("cuda", dense=(3, 1), keys=200, heads=8, key_heads=2, block={})
    with path.forced():
        assert explain(call).kernel.endswith(f" {3 * 2} CTAs")
