"""The long-KV kernels among views, empty sequences, padding, neighbours and bad offsets."""

import pytest
import torch

from support.attention import (
    AFFINE,
    BAD_OFFSETS,
    BLOCK,
    LONG_KEYS,
    OPERATOR,
    ORDERED,
    PORTABLE,
    TENSORS,
    assert_does_no_harm,
    assert_gradients_match,
    assert_matches,
    make_call,
    offsets_of,
    on_paths,
)
from support.attention_long_keys import JAGGED, check, either_kind, either_size
from support.gradients import assert_equal

with_the_same_bits = on_paths(OPERATOR, ORDERED, PORTABLE)
either_function = pytest.mark.parametrize(
    "options", [{"block": {}}, {"block": BLOCK, "affine": AFFINE}], ids=["gdpa", "block"]
)


@with_the_same_bits
@either_function
@either_size
@pytest.mark.parametrize("layout", ["heads_first", "projection"])
def test_views_give_the_bits_of_their_copies(path, options, size, layout):
    shape = {"dense": (2, 200), "keys": 200, "heads": 4, "key_heads": 2, "size": size}
    if layout == "projection":
        shape |= {"dense": None, "lengths": (130, 0, 270), "keys": (130, 0, 270)}
    call = make_call(path.device, **shape, **options, activation="softmax", causal=True)
    tensors = [call["q"], call["k"], call["v"], path.upstream_for(call)]
    if layout == "projection":
        q, k, v, upstream = torch.cat(tensors, 1).split([4, 2, 2, 4], 1)
    else:
        q, k, v, upstream = (each.transpose(1, 2).contiguous().transpose(1, 2) for each in tensors)
    output, grads = path.step(call | {"q": q, "k": k, "v": v}, upstream)
    assert_equal((output, grads), path.step(call, tensors[-1]))
    assert_gradients_match(grads, call, upstream)


@on_paths(OPERATOR, LONG_KEYS, ORDERED, PORTABLE)
@either_kind
def test_what_sees_nothing_and_what_nothing_sees_is_exactly_zero(path, activation):
    shape = {"lengths": (0, 140, 0, 300, 10, 0), "keys": (200, 0, 0, 20, 300, 1), "size": 64}
    call = make_call(path.device, **shape, block={}, activation=activation, window=(20, 0))
    check(path, call)
    call["q"][:140] = call["k"][:200] = call["v"][:200] = torch.nan
    output, (grad_q, *of_keys) = path.step(call, torch.randn_like(call["q"]))
    for by_query in (output, grad_q):
        assert not by_query[: 140 + 280].any()
        assert by_query.isfinite().all()
    for by_key in of_keys:
        assert not by_key[:200].any()
        assert not by_key[220 : 220 + 270].any()
        assert not by_key[-1].any()
        assert by_key.isfinite().all()


@on_paths(OPERATOR, LONG_KEYS, PORTABLE)
@pytest.mark.parametrize(
    "shape",
    [
        {"lengths": (), "keys": ()},
        {"lengths": (), "keys": (), "padding": (2, 140)},
        {"lengths": (0, 0), "keys": (200, 3)},
        {"lengths": (0, 0), "keys": (0, 0), "padding": (2, 140)},
        {"dense": (0, 5), "keys": 200},
        {"dense": (3, 0), "keys": 200},
        {"dense": (0, 5), "keys": (), "shares_q": True, "padding": (2, 140)},
    ],
    ids=str,
)
def test_softmax_with_nothing_to_do_gives_zeros_and_gradients_of_zeros(path, shape):
    call = make_call(path.device, activation="softmax", affine=AFFINE, **shape)
    (output,) = path.run(call)
    assert not output.any()
    grads = path.gradients(call, torch.ones_like(output))
    assert_equal(grads, [torch.zeros_like(call[name]) for name in TENSORS])


@with_the_same_bits
@either_kind
@either_function
@pytest.mark.parametrize("eps", [1e-5, 0])
def test_padding_reaches_nothing_whatever_it_holds(path, activation, options, eps):
    options = options | ({"eps": eps} if options["block"] else {"causal": eps == 0})
    call = make_call(path.device, **JAGGED, **options, size=64, activation=activation)
    upstream = path.upstream_for(call)
    output, grads = path.step(call, upstream)
    before, after = JAGGED["padding"]
    for padding in (slice(before), slice(-after, None)):
        assert not any(result[padding].any() for result in (output, *grads[:3]))
        for tensor in (call["q"], call["k"], call["v"], upstream):
            tensor[padding] = torch.nan
    assert_equal(path.step(call, upstream), (output, grads))


@with_the_same_bits
@either_kind
@either_function
@pytest.mark.parametrize("causal", [False, True])
def test_a_nan_in_any_one_tensor_of_both_neighbours_reaches_nothing(
    path, activation, options, causal
):
    shape = {"lengths": (70, 150, 5), "keys": (130, 170, 70), "size": 128 if causal else 64}
    call = make_call(path.device, **shape, **options, activation=activation, causal=causal)
    queries, keys = slice(70, 220), slice(130, 300)
    tensors = {name: call[name] for name in "qkv"} | {"upstream": path.upstream_for(call)}

    def of_the_middle_sequence(upstream, **inputs):
        output, (grad_q, grad_k, grad_v, *_) = path.step(call | inputs, upstream)
        return output[queries], grad_q[queries], grad_k[keys], grad_v[keys]

    clean = of_the_middle_sequence(**tensors)
    for name, tensor in tensors.items():
        spoilt, own = torch.full_like(tensor, torch.nan), keys if name in ("k", "v") else queries
        spoilt[own] = tensor[own]
        assert_equal(of_the_middle_sequence(**tensors | {name: spoilt}), clean)


@on_paths(LONG_KEYS, ORDERED, PORTABLE)
@either_kind
@pytest.mark.parametrize(
    "names", [["cu_seqlens_q"], ["cu_seqlens_k"], ["cu_seqlens_q", "cu_seqlens_k"]], ids="+".join
)
def test_bad_offsets_do_the_kernels_no_harm(path, activation, names):
    shape = {"lengths": (80, 80), "keys": (80, 80), "causal": activation == "softmax"}
    call = make_call(path.device, **shape, affine=AFFINE, activation=activation)
    for offsets in BAD_OFFSETS:
        assert_does_no_harm(path, call, names, offsets)
    # Each sequence here overlaps the next but one, so there are more tiles than rows could fill.
    call = make_call(path.device, (10,) * 60, keys=(10,) * 60, activation=activation)
    assert_does_no_harm(path, call, names, (0, 600) * 30 + (0,))
    check(path, call)


@on_paths(LONG_KEYS, ORDERED, PORTABLE)
def test_65536_sequences(path):
    call = make_call(path.device, dense=(65536, 1), keys=3, size=64, activation="silu")
    upstream = path.upstream_for(call)
    packed = {name: call[name].flatten(0, 1) for name in "qkv"} | {
        "cu_seqlens_q": offsets_of([1] * 65536, path.device),
        "cu_seqlens_k": offsets_of([3] * 65536, path.device),
        "max_seqlen_k": 3,
    }
    for layout, grad in [({}, upstream), (packed, upstream[:, 0])]:
        output, grads = path.step(call | layout, grad)
        assert_matches([output.view_as(upstream)], call)
        grads = [grad.view_as(call[name]) for grad, name in zip(grads, "qkv", strict=True)]
        assert_gradients_match(grads, call, upstream)
