"""The values and the gradients of every call that the short-KV kernels take."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import freenorm
from support.attention import (
    AFFINE,
    BLOCK,
    CPU,
    OPERATOR,
    PORTABLE,
    TRANSPORTS,
    UNFUSED,
    assert_matches,
    make_call,
    on_paths,
    upstream_for,
)
from support.attention_loop import unfused
from support.baselines import ACTIVATIONS
from support.calls import map_tensors
from support.gradients import assert_equal

pytestmark = on_paths(CPU, OPERATOR, UNFUSED, *TRANSPORTS, PORTABLE)
either_function = pytest.mark.parametrize("block", [{}, BLOCK], ids=["gdpa", "block"])


@either_function
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_activation_with_short_keys(path, dtype, block, activation):
    path.check_training(make_call(path.device, dtype=dtype, block=block, activation=activation))


@pytest.mark.parametrize("pre_norm", ["layer", "rms", None])
@pytest.mark.parametrize("post_norm", ["rms", None])
@pytest.mark.parametrize("inner", [False, True])
@pytest.mark.parametrize("outer", [False, True])
def test_each_norm_and_residual_with_short_keys(path, pre_norm, post_norm, inner, outer):
    block = dict(zip(BLOCK, (pre_norm, post_norm, inner, outer), strict=True))
    path.check_training(make_call(path.device, heads=3, block=block))


def test_the_defaults_are_the_whole_block(path):
    call = make_call(path.device, activation="gelu_tanh", scale=128**-0.5, eps=1e-5)
    with path.forced():
        output = freenorm.flash_norm_attention(
            call["q"], call["k"], call["v"], cu_seqlens_q=call["cu_seqlens_q"]
        )
    assert_equal(output, path.check(call))


@pytest.mark.parametrize("residual", ["inner_residual", "outer_residual"])
def test_a_missing_residual_would_be_noticed(path, residual):
    call = make_call(path.device)
    output, (incomplete,) = path.check(call), unfused(call | {residual: False})
    assert (output - incomplete).float().norm() > 0.3 * output.float().norm()


@pytest.mark.parametrize("affine", [*([name] for name in AFFINE), AFFINE], ids="+".join)
@pytest.mark.parametrize("affine_dtype", [None, torch.float32])
def test_affine_parameters_with_short_keys(path, dtype, affine, affine_dtype):
    path.check_training(
        make_call(path.device, heads=3, dtype=dtype, affine=affine, affine_dtype=affine_dtype)
    )


def test_an_rms_pre_norm_takes_a_bias_and_a_large_eps(path):
    path.check_training(make_call(path.device, affine=AFFINE, pre_norm="rms", eps=0.5))


@either_function
@pytest.mark.parametrize("keys", [1, 7, 64, 65, 127, 128])
def test_key_counts(path, block, keys):
    path.check_training(make_call(path.device, keys=keys, block=block))


@pytest.mark.parametrize("heads", range(1, 17))
def test_every_head_count_that_a_cluster_holds(path, heads):
    path.check_training(make_call(path.device, heads=heads, keys=24, affine=AFFINE))


@either_function
@pytest.mark.parametrize("dense", [(1, 1), (3, 63), (2, 64), (5, 65), (1, 385)], ids=str)
def test_dense_queries(path, block, dense):
    path.check_training(make_call(path.device, dense=dense, keys=40, block=block))


@pytest.mark.parametrize("scale", [0, -0.25, 1])
def test_any_finite_scale(path, scale):
    path.check_training(make_call(path.device, scale=scale))


def test_inputs_and_the_upstream_gradient_are_not_modified(path):
    call = make_call(path.device, affine=AFFINE, padding=(3, 5))
    upstream = upstream_for(call)
    tensors = [upstream, *filter(torch.is_tensor, call.values())]
    before = map_tensors(torch.clone, tensors)
    path.run(call)
    path.gradients(call, upstream)
    assert_equal(tensors, before)


def test_autocast_casts_k_and_v_but_no_parameter(path, dtype):
    call = make_call(path.device, dtype=torch.float32, affine=AFFINE)
    call["q"] = call["q"].to(dtype)
    with torch.autocast(path.device, dtype):
        results = path.run(call)
    assert_matches(results, call | {name: call[name].to(dtype) for name in "qkv"})


def test_random_calls_with_short_keys(path):
    @settings(max_examples=25)
    @given(
        lengths=st.lists(st.sampled_from([0, 1, 63, 64, 65]) | st.integers(0, 200), max_size=5),
        padding=st.tuples(st.integers(0, 70), st.integers(0, 70)),
        heads=st.integers(1, 5),
        keys=st.integers(1, 128),
        dtype=st.sampled_from([torch.bfloat16, torch.float16]),
        activation=st.sampled_from(list(ACTIVATIONS)),
        pre_norm=st.sampled_from(["layer", "rms", None]),
        post_norm=st.sampled_from(["rms", None]),
        inner_residual=st.booleans(),
        outer_residual=st.booleans(),
        affine=st.sets(st.sampled_from(AFFINE)),
    )
    def check(lengths, affine, **options):
        torch.manual_seed(0)
        affine = [name for name in sorted(affine) if options[name.rpartition("_")[0]]]
        path.check(make_call(path.device, lengths, affine=affine, **options))
        if not path.uses_the_operators:
            return
        # Two errors can be compared only if many roundings make up each. That takes many tokens,
        # and no token whose attention is so small by chance that the post-norm magnifies it.
        if options["post_norm"] and not options["inner_residual"]:
            options["keys"] = max(options["keys"], 32)
        path.check_gradients(make_call(path.device, [*lengths, 150], affine=affine, **options))

    check()
