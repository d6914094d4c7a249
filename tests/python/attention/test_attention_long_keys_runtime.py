"""The long-KV kernels' schedules, transports, order of sums and graphs."""

from dataclasses import replace

import pytest
import torch

from support.attention import (
    AFFINE,
    LONG_KEYS,
    LONG_KV,
    ORDERED,
    PORTABLE,
    SHORT_KV,
    assert_gradients_match,
    assert_matches,
    captured,
    deterministic,
    make_call,
    offsets_of,
    on_paths,
    step,
)
from support.attention_long_keys import JAGGED, check, either_kind
from support.gradients import assert_equal
from support.runtime import assert_repeats_beside_a_busy_stream

either_order = on_paths(LONG_KEYS, ORDERED, PORTABLE)

# Many blocks of keys add to each block of q's gradient, and the sequences' costs are uneven.
UNEVEN = {"lengths": (1, 1100, 129, 0, 700, 64), "keys": (300, 1100, 0, 130, 900, 65)}


@either_order
@either_kind
@pytest.mark.parametrize(
    ("sm_count", "options"),
    [
        (1, {"block": {}, "key_heads": 1}),
        (3, {"affine": AFFINE, "causal": True}),
        (7, {"affine": AFFINE, "window": (200, 70), "size": 64}),
    ],
    ids=["one_cta", "one_team", "two_teams"],
)
def test_few_sms_take_many_tiles_each(path, activation, sm_count, options):
    call = make_call(path.device, **UNEVEN, heads=3, activation=activation, **options)
    check(replace(path, sm_count=sm_count), call)


@on_paths(LONG_KEYS)
@pytest.mark.parametrize("transport", ["cluster", "global"])
@pytest.mark.parametrize(
    "options",
    [
        {"heads": 1},
        {"heads": 2, "post_norm": None},
        {"heads": 3, "pre_norm": None, "size": 64},
        {"heads": 8, "activation": "softmax", "size": 64},
        {"heads": 16, "pre_norm": "rms", "causal": True},
    ],
    ids=str,
)
def test_each_transport(path, transport, options):
    path = replace(path, name=transport)
    call = make_call(path.device, **JAGGED, **options)
    check(path, call)
    check(replace(path, sm_count=2 * options["heads"]), call)


@on_paths(LONG_KEYS)
@pytest.mark.parametrize(("first", "second"), [(SHORT_KV, LONG_KV), (LONG_KV, SHORT_KV)], ids=str)
def test_each_pass_may_take_either_kernel(path, first, second):
    call = make_call(path.device, keys=100, affine=AFFINE, padding=(3, 70))
    upstream = path.upstream_for(call)
    with replace(path, tile=second).forced(backward=True):
        grads = replace(path, tile=first).gradients(call, upstream)
    assert_gradients_match(grads, call, upstream)


@on_paths(ORDERED, PORTABLE)
@either_kind
def test_deterministic_mode_gives_the_same_bits_and_the_default_nearly(path, activation):
    options = {"heads": 4, "key_heads": 2, "affine": AFFINE, "causal": activation == "softmax"}
    call = make_call(path.device, **UNEVEN, **options, activation=activation)
    upstream = path.upstream_for(call)
    output, grads = path.step(call, upstream)
    assert_gradients_match(grads, call, upstream)

    def in_order():
        # The busy stream's products are cuBLAS's, which may refuse to run in this mode.
        with deterministic():
            return step(call, upstream)

    with path.forced():
        assert_equal(assert_repeats_beside_a_busy_stream(in_order), (output, *grads))
        same_output, *others = step(call, upstream)
    assert_equal(same_output, output)
    for other, grad in zip(others, grads, strict=True):
        assert (other - grad).double().norm() < torch.finfo(grad.dtype).eps * grad.double().norm()


@either_order
@either_kind
def test_a_graph_replays_a_step_with_new_data_and_both_offsets(path, activation):
    options = {"affine": AFFINE, "window": (300, 20), "key_heads": 1, "activation": activation}
    call = make_call(path.device, **JAGGED, **options) | {"max_seqlen_k": 700}
    upstream = path.upstream_for(call)
    with path.forced(), deterministic(path.is_deterministic):
        graph, (output, *grads) = captured(lambda: step(call, upstream))
    for lengths, keys in [
        ((0, 0, 570, 0, 0), (1, 0, 700, 0, 0)),
        ((0,) * 5, (0,) * 5),
        ((129, 1, 130, 131, 132), (260, 129, 0, 130, 131)),
    ]:
        for name in "qkv":
            call[name].copy_(call[name].roll(1, 0))
        call["cu_seqlens_q"].copy_(offsets_of(lengths, path.device))
        call["cu_seqlens_k"].copy_(offsets_of(keys, path.device))
        graph.replay()
        assert_matches([output], call)
        assert_gradients_match(grads, call, upstream)
