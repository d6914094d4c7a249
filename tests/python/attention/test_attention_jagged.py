"""Packed and nested queries: empty sequences, padding, neighbours and uneven work."""

import pytest
import torch

from freenorm._attention import checks
from support.attention import (
    AFFINE,
    BAD_OFFSETS,
    BLOCK,
    CPU,
    FUSED,
    LONG_KEYS,
    OPERATOR,
    PORTABLE,
    TRANSPORTS,
    UNFUSED,
    assert_does_no_harm,
    assert_gradients_match,
    assert_matches,
    make_call,
    nested,
    offsets_of,
    on_paths,
    upstream_for,
)
from support.calls import without
from support.gradients import assert_equal

everywhere = on_paths(CPU, OPERATOR, UNFUSED, *TRANSPORTS, PORTABLE)
either_function = pytest.mark.parametrize("block", [{}, BLOCK], ids=["gdpa", "block"])

UNEVEN = (1, 127, 128, 129, 0, 1025)


@everywhere
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("stride", [1, 3])
def test_offsets_of_either_dtype_and_any_stride(path, dtype, stride):
    call = make_call(path.device, keys=16)
    table = torch.full((5, stride), -1, dtype=dtype, device=path.device)
    path.check_training(call | {"cu_seqlens_q": table[:, -1].copy_(call["cu_seqlens_q"])})


@everywhere
@pytest.mark.parametrize(
    "lengths",
    [
        pytest.param(UNEVEN, id="uneven"),
        pytest.param((0, 1, 0, 129, 0), id="some_empty"),
        pytest.param((1,) * 300 + (0,) * 300 + (65,) + (1, 0) * 40, id="runs"),
        pytest.param((0,) * 1100 + (3,), id="only_the_last"),
        pytest.param((3,) * 20 + (5000,) + (2,) * 20, id="one_long"),
    ],
)
def test_sequence_lengths(path, lengths):
    call = make_call(path.device, lengths, heads=3, keys=9)
    path.check(call)
    if len(lengths) < 100:
        path.check_gradients(call)


@on_paths(OPERATOR, *TRANSPORTS, LONG_KEYS, PORTABLE)
@pytest.mark.parametrize("empty", [1, 1100])
def test_runs_of_empty_sequences_among_the_gradients(path, empty):
    """The loop, which is slow, gets the batch without them."""
    lengths = (1,) * 30 + (65, 200)
    short = make_call(path.device, lengths, heads=3, keys=4, affine=AFFINE)
    spaced = (0,) * empty + lengths[:-2] + (0,) * empty + lengths[-2:] + (0,) * empty
    call = short | {"cu_seqlens_q": offsets_of(spaced, path.device)}
    has_rows = call["cu_seqlens_q"].diff() > 0
    for name in "kv":
        call[name] = short[name].new_full((len(spaced), 4, 3, 128), torch.nan)
        call[name][has_rows] = short[name]
    upstream = upstream_for(short)
    grad_q, *of_keys, pre_gain, pre_bias, post_gain = path.gradients(call, upstream)
    assert not any(grad[~has_rows].any() for grad in of_keys)
    grads = grad_q, *(grad[has_rows] for grad in of_keys), pre_gain, pre_bias, post_gain
    assert_gradients_match(grads, short, upstream)


@on_paths(*TRANSPORTS, PORTABLE)
@pytest.mark.parametrize("heads", [1, 2, 3, 8, 16])
@pytest.mark.parametrize("longest", [0, 40000])
def test_many_tiles_for_each_sm(path, heads, longest):
    lengths = torch.randint(0, 400, (100,)).tolist()
    lengths[37] = longest
    call = make_call(path.device, lengths, heads=heads, affine=AFFINE, padding=(5, 300))
    if longest:
        path.check_training(call)
    else:
        path.check(call)


@on_paths(UNFUSED, *TRANSPORTS, PORTABLE)
def test_65536_sequences_of_one_query(path):
    call = make_call(path.device, dense=(65536, 1), keys=3)
    packed = {"q": call["q"][:, 0], "cu_seqlens_q": offsets_of([1] * 65536, path.device)}
    assert_matches([path.run(call | packed)[0][:, None]], call)
    path.check(call)
    if path.uses_the_operators:
        upstream = upstream_for(call)
        grad_q, grad_k, grad_v = path.gradients(call | packed, upstream[:, 0])
        assert_gradients_match([grad_q[:, None], grad_k, grad_v], call, upstream)


@everywhere
@either_function
@pytest.mark.parametrize("padding", [(0, 27), (70, 0), (1, 300)], ids=str)
def test_padding_rows_are_zero_whatever_they_hold(path, block, padding):
    affine = AFFINE if block else ()
    call = make_call(path.device, (5, 128), padding=padding, keys=16, block=block, affine=affine)
    first, last = padding[0], padding[0] + 133
    call["q"][:first] = call["q"][last:] = torch.nan
    output = path.check(call)
    assert not output[:first].any()
    assert not output[last:].any()


@everywhere
@pytest.mark.parametrize(
    "shape",
    [
        {"lengths": ()},
        {"lengths": (), "padding": (2, 70)},
        {"lengths": (0, 0)},
        {"lengths": (0, 0), "padding": (2, 70)},
        {"dense": (0, 5)},
        {"dense": (3, 0)},
    ],
    ids=str,
)
def test_nothing_to_do_gives_zeros_and_gradients_of_zeros(path, shape):
    call = make_call(path.device, keys=8, affine=AFFINE, **shape)
    assert_equal(path.run(call)[0], torch.zeros_like(call["q"]))
    grads = path.gradients(call, torch.ones_like(call["q"]))
    assert_equal(grads, [torch.zeros_like(call[name]) for name in ("q", "k", "v", *AFFINE)])


@everywhere
def test_empty_sequences_get_zero_gradients_whatever_their_keys_hold(path):
    call = make_call(path.device, (0, 1, 0, 129, 0), keys=7)
    clean = path.check(call)
    call["k"][::2] = call["v"][::2] = torch.nan
    assert_equal(path.run(call)[0], clean)
    grads = path.gradients(call, torch.randn_like(clean))
    assert all(grad.isfinite().all() for grad in grads)
    assert not any(grad[::2].any() for grad in grads[1:])


@everywhere
@either_function
@pytest.mark.parametrize(
    ("kept", "spoilt"), [(slice(0, 5), slice(5, 133)), (slice(5, 133), slice(0, 5))], ids=["0", "1"]
)
def test_a_neighbours_nan_reaches_no_output_or_gradient(path, block, kept, spoilt):
    call = make_call(path.device, (5, 128), keys=7, block=block)
    upstream = upstream_for(call)
    sequence = int(kept.start > 0)

    def of_the_sequence():
        grad_q, grad_k, grad_v = path.gradients(call, upstream)
        return path.run(call)[0][kept], grad_q[kept], grad_k[sequence], grad_v[sequence]

    clean = of_the_sequence()
    call["q"][spoilt] = upstream[spoilt] = torch.nan
    call["k"][1 - sequence] = call["v"][1 - sequence] = torch.nan
    assert_equal(of_the_sequence(), clean)


@on_paths(CPU, OPERATOR, *TRANSPORTS, PORTABLE)
@pytest.mark.parametrize("eps", [1e-5, 0])
def test_padding_reaches_no_gradient(path, eps):
    call = make_call(path.device, (5, 128), padding=(2, 25), keys=7, affine=AFFINE, eps=eps)
    path.check_gradients(call)
    upstream = upstream_for(call)
    clean = path.gradients(call, upstream)
    for rows in (slice(2), slice(135, None)):
        assert not clean[0][rows].any()
        call["q"][rows] = upstream[rows] = torch.nan
    assert_equal(path.gradients(call, upstream), clean)


@on_paths(CPU, UNFUSED)
@pytest.mark.parametrize("offsets", BAD_OFFSETS, ids=str)
@pytest.mark.parametrize("name", ["cu_seqlens_q", "cu_seqlens_k"])
def test_pytorchs_operators_clamp_offsets_that_cannot_be_checked(path, monkeypatch, offsets, name):
    monkeypatch.setattr(checks, "_is_readable", lambda offsets: False)
    call = make_call(path.device, (80, 80), keys=(80, 80), size=16) | {"max_seqlen_k": 160}
    bad = torch.tensor(offsets, device=path.device)
    clamped = bad.clamp(0, 160).cummax(0).values
    assert_matches(path.run(call | {name: bad}), call | {name: clamped})


@on_paths(*TRANSPORTS, PORTABLE)
@pytest.mark.parametrize("offsets", BAD_OFFSETS, ids=str)
def test_bad_offsets_do_the_kernel_no_harm(path, offsets):
    call = make_call(path.device, (80, 80), keys=7, affine=AFFINE)
    assert_does_no_harm(path, call, ["cu_seqlens_q"], offsets)
    path.check_training(call)


@on_paths(CPU, OPERATOR, UNFUSED, FUSED, PORTABLE)
@either_function
def test_a_nested_q_gives_a_nested_result_and_gradient(path, block):
    call = make_call(path.device, keys=16, block=block)
    upstream = upstream_for(call)
    rows = call["q"].clone().requires_grad_()
    q = nested(rows, call["cu_seqlens_q"].long(), max_seqlen=130)
    (output,) = path.run(without(call, "cu_seqlens_q") | {"q": q})
    assert (output.layout, output.shape) == (torch.jagged, q.shape)
    assert output.offsets() is q.offsets()
    assert output._maybe_max_seqlen == 130
    assert_equal(output.values(), path.check(call))
    grads = torch.autograd.grad(output.values(), rows, upstream)
    assert_equal(grads, path.gradients(call, upstream, ["q"]))
