"""Dropout on attention's probs: one mask on every path and in both passes."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import freenorm
from support.attention import (
    AFFINE,
    CPU,
    LONG_KEYS,
    OPERATOR,
    ORDERED,
    PORTABLE,
    SPREAD,
    UNFUSED,
    captured,
    make_call,
    on_paths,
)
from support.attention_long_keys import JAGGED, check, either_kind, either_size

CALLS = {
    "dense": {"dense": (2, 140), "keys": 203, "block": {}},
    "causal": {"dense": (1, 270), "keys": 270, "block": {}, "causal": True, "key_heads": 1},
    "jagged": JAGGED | {"block": {}},
    "shared_q": {"dense": (2, 70), "shares_q": True, "block": {}},
    "block": {"dense": (2, 70), "affine": AFFINE},
}


@on_paths(OPERATOR, UNFUSED, LONG_KEYS, ORDERED, PORTABLE)
@either_kind
@either_size
@pytest.mark.parametrize("name", CALLS)
def test_both_passes_use_the_documented_mask(path, name, activation, size, known_seed):
    options = {"activation": activation, "size": size, "dropout": 0.3}
    check(path, make_call(path.device, **CALLS[name], **options))


@on_paths(PORTABLE, SPREAD)
@either_kind
@pytest.mark.parametrize("size", [72, 256])
def test_the_widest_heads_and_the_splits_use_it_too(path, activation, size, known_seed):
    options = {"activation": activation, "size": size, "dropout": 0.3, "block": {}}
    check(path, make_call(path.device, dense=(1, 1030), keys=1100, **options))


@on_paths(CPU, LONG_KEYS, PORTABLE)
@pytest.mark.parametrize("rate", [1e-7, 0.1, 0.9])
def test_any_rate_with_a_boolean_mask(path, rate, known_seed):
    mask = torch.rand(2, 1, 140, 203, device=path.device) < 0.7
    check(
        path,
        make_call(path.device, **CALLS["dense"], activation="softmax", mask=mask, dropout=rate),
    )


@on_paths(CPU, LONG_KEYS, PORTABLE)
def test_a_rate_of_one_drops_everything(path):
    call = make_call(path.device, **CALLS["dense"], activation="softmax", dropout=1.0)
    output, grads = path.step(call, torch.ones_like(call["q"]))
    assert not any(each.any() for each in (output, *grads))


def kept(device, rate=0.25):
    """With equal scores and the identity for values, the output shows the mask."""
    q = torch.zeros(4, 256, 4, 128, dtype=torch.bfloat16, device=device)
    v = torch.eye(128, dtype=q.dtype, device=device)[:, None].expand(4, -1, 4, -1)
    return freenorm.gdpa(q, v, v, activation="softmax", dropout=rate) > 0


def test_the_rate_is_right_and_neighbours_are_independent(hopper):
    centered = (kept(hopper).double() - 0.75) / (0.75 * 0.25) ** 0.5
    bound = 5 / centered.numel() ** 0.5
    assert centered.mean().abs() < bound
    for dimension, distance in [(0, 1), (2, 1), *((d, n) for d in (1, 3) for n in (1, 2, 8, 16))]:
        assert (centered * centered.roll(distance, dimension)).mean().abs() < bound


def test_the_mask_follows_the_seed(hopper):
    first, second = kept(hopper), kept(hopper)
    torch.manual_seed(0)
    assert torch.equal(kept(hopper), first)
    assert not torch.equal(second, first)


@pytest.mark.hopper
def test_each_replay_has_a_new_mask():
    graph, mask = captured(lambda: kept("cuda"))
    graph.replay()
    first = mask.clone()
    graph.replay()
    assert not torch.equal(mask, first)


@on_paths(OPERATOR, LONG_KEYS, PORTABLE)
def test_checkpointing_recomputes_the_same_mask(path):
    call = make_call(path.device, **CALLS["dense"], activation="softmax", dropout=0.5)
    v, grads = call.pop("v").requires_grad_(), []

    def loss(v):
        return freenorm.gdpa(v=v, **call).square().sum()

    for function in (loss, lambda v: checkpoint(loss, v, use_reentrant=False)):
        torch.manual_seed(0)
        with path.forced():
            grads += torch.autograd.grad(function(v), v)
    assert torch.equal(*grads)


def test_the_module_drops_only_in_training():
    module, q = freenorm.nn.FlashNormAttention(16, dropout=0.5), torch.randn(2, 5, 2, 8)
    plain = freenorm.flash_norm_attention(q, q, q)
    assert not torch.allclose(module(q, q, q), plain)
    torch.testing.assert_close(module.eval()(q, q, q), plain)
    with pytest.raises(ValueError, match="dropout is 2; expected a probability"):
        freenorm.nn.FlashNormAttention(16, dropout=2)
