"""Views of every kind, and tensors too large for 32-bit offsets."""

import pytest
import torch

from support.attention import (
    AFFINE,
    CPU,
    ORDERED,
    PORTABLE,
    TENSORS,
    TRANSPORTS,
    UNFUSED,
    assert_gradients_match,
    assert_matches,
    make_call,
    offsets_of,
    on_paths,
    upstream_for,
)
from support.calls import map_tensors, misaligned
from support.gradients import assert_equal

everywhere = on_paths(CPU, UNFUSED, *TRANSPORTS, PORTABLE)
with_long_keys = on_paths(CPU, UNFUSED, *TRANSPORTS, ORDERED, PORTABLE)
dense_and_packed = pytest.mark.parametrize("dense", [(3, 70), None], ids=["dense", "packed"])


def restrided(tensor, strides):
    return torch.empty_strided(
        tensor.shape, strides, dtype=tensor.dtype, device=tensor.device
    ).copy_(tensor)


def among_nans(tensor, dim, extra):
    """A view with `extra` places of NaN after it along `dim`."""
    shape = list(tensor.shape)
    shape[dim] += extra
    return tensor.new_full(shape, torch.nan).narrow(dim, 0, tensor.shape[dim]).copy_(tensor)


def check_views(path, call):
    """The kernel's gradients have the same bits as for packed copies."""
    output = path.check(call)
    if path.uses_the_operators:
        upstream = upstream_for(call)
        packed = map_tensors(lambda t: t.clone(memory_format=torch.contiguous_format), call)
        grads = path.gradients(call, upstream)
        assert_equal(grads, path.gradients(packed, upstream))
        assert all(grad.is_contiguous() for grad in grads)
    return output


VIEWS = {
    "heads_first": lambda t: t.transpose(-2, -3).contiguous().transpose(-2, -3),
    "batch_inside": lambda t: t.transpose(0, 1).contiguous().transpose(0, 1),
    "columns_first": lambda t: t.mT.contiguous().mT,
    "every_other_column": lambda t: t.repeat_interleave(2, -1)[..., ::2],
    "padded_heads": lambda t: among_nans(t, -1, 8),
    "oddly_padded_heads": lambda t: among_nans(t, -1, 3),
    "fewer_heads": lambda t: among_nans(t, -2, 1),
    "fewer_rows": lambda t: among_nans(t, -3, 5),
}


@with_long_keys
@dense_and_packed
@pytest.mark.parametrize("view", VIEWS)
def test_strided_views(path, dense, view):
    call = make_call(path.device, dense=dense, heads=3, keys=20)
    output = check_views(path, call | {name: VIEWS[view](call[name]) for name in "qkv"})
    assert output.is_contiguous()


@everywhere
@pytest.mark.parametrize("dim", [2, 3], ids=["qkv_then_heads", "heads_then_qkv"])
@pytest.mark.parametrize("is_packed", [False, True])
def test_views_of_one_projection(path, dim, is_packed):
    call = make_call(path.device, dense=(3, 70), keys=70)
    q, k, v = torch.stack([call[name] for name in "qkv"], dim).unbind(dim)
    call |= {"q": q, "k": k, "v": v}
    if is_packed:
        call |= {"q": q.flatten(0, 1), "cu_seqlens_q": offsets_of((5, 140, 65), path.device)}
    check_views(path, call)


@with_long_keys
@pytest.mark.parametrize("names", ["q", "k", "kv"])
@pytest.mark.parametrize("dim", range(4))
def test_expanded_tensors(path, names, dim):
    call = make_call(path.device, dense=(3, 70), keys=20, pre_norm="rms")
    views = {name: call[name].narrow(dim, 0, 1).expand_as(call[name]) for name in names}
    check_views(path, call | views)


@everywhere
@pytest.mark.parametrize("name", [*TENSORS, "cu_seqlens_q"])
def test_misaligned_views(path, name):
    call = make_call(path.device, keys=20, affine=AFFINE)
    assert_equal(check_views(path, call | {name: misaligned(call[name])}), path.run(call)[0])


@everywhere
@pytest.mark.parametrize("name", AFFINE)
def test_strided_and_expanded_parameters(path, name):
    call = make_call(path.device, keys=20, affine=AFFINE)
    check_views(path, call | {name: restrided(call[name], (3,))})
    check_views(path, call | {name: call[name][:1].expand(256)})


@with_long_keys
@pytest.mark.parametrize("heads", [1, 2])
@pytest.mark.parametrize("stride", [0, 1, 2**40 + 1])
@pytest.mark.parametrize("dense", [(1, 1), None], ids=["dense", "packed"])
def test_dimensions_of_one_may_have_any_stride(path, heads, stride, dense):
    call = make_call(path.device, (1,), dense=dense, heads=heads, keys=1)
    views = {}
    for name in "qkv":
        sizes = zip(call[name].shape, call[name].stride(), strict=True)
        strides = [stride if size == 1 else own for size, own in sizes]
        views[name] = call[name].as_strided(call[name].shape, strides)
    assert_matches(path.run(call | views), call)


@on_paths(*TRANSPORTS, ORDERED, PORTABLE)
@pytest.mark.parametrize(
    ("name", "dense", "dim"),
    [("q", None, 0), ("q", (3, 3), 0), ("q", (3, 3), 1), ("k", None, 0), ("v", None, 1)],
)
def test_three_rows_that_lie_2_to_the_30_apart(path, name, dense, dim):
    call = make_call(path.device, (1, 1, 1), dense=dense, keys=3)
    strides = list(call[name].stride())
    strides[dim] = 2**30
    spread = call | {name: restrided(call[name], strides)}
    assert_matches(path.run(spread), call)
    upstream = upstream_for(call)
    assert_equal(path.gradients(spread, upstream), path.gradients(call, upstream))


@on_paths(*TRANSPORTS, ORDERED, PORTABLE)
def test_a_step_on_a_q_of_more_than_2_to_the_31_elements(path):
    call = make_call(path.device, (200, 300), keys=20)
    tokens = 2**23 + 128
    q, upstream = (call["q"].new_zeros(tokens, 2, 128) for _ in range(2))
    q[-500:], upstream[-500:] = call["q"], upstream_for(call)
    offsets = offsets_of((tokens - 300, 300), path.device)
    output, (grad_q, *of_keys) = path.step(call | {"q": q, "cu_seqlens_q": offsets}, upstream)
    assert_matches([output[-500:]], call)
    assert_gradients_match([grad_q[-500:], *of_keys], call, upstream[-500:])
    # Rows of zeros give zeros, so a store that wrapped around would show here.
    assert not output[: 2**16].any()
    assert not grad_q[: 2**16].any()
