"""Autograd through norm_linear, with the norm's backward pass in the GEMM and after it."""

import pytest
import torch

from support.baselines import ACTIVATIONS, unfused
from support.calls import VECTORS, folded, make_pre_norm_call, map_tensors, run
from support.gradients import (
    OperatorCalls,
    assert_gradients_accurate,
    check_gradients,
    correlated_upstream,
    gradients,
)
from support.operations import OPERATIONS
from support.paths import CPU, PLANNED, PRE_NORM_PATHS

pytestmark = pytest.mark.usefixtures("through_the_operators")

RAGGED = (136, 8, 72, 200, 24, 64, 8, 120, 40)
REGROUPED, ONE_BY_ONE = "linear_norm_backward", "norm_backward"
both_routes = pytest.mark.parametrize(
    "route", [REGROUPED, ONE_BY_ONE], ids=["regrouped", "one_by_one"]
)


def check_route(route, call, **choices):
    assert check_gradients(run, call, **choices) & {REGROUPED, ONE_BY_ONE} == {route}


def rows_for(route, widths):
    if route == REGROUPED:
        return 2 * sum(widths)
    return (10 * sum(widths) - 1) // (16 * len(widths) - 11)  # The most that take this route.


@both_routes
@pytest.mark.parametrize("path", PRE_NORM_PATHS)
@pytest.mark.parametrize("activation", [None, "gelu"])
@pytest.mark.parametrize("fp32", [(), VECTORS], ids=["narrow", "fp32"])
def test_gradients_match_fp64(route, path, norm, dtype, activation, fp32):
    widths = (24, 8) if route == REGROUPED else (1024, 72)
    settings = {"norm": norm, "dtype": dtype, "options": VECTORS, "fp32": fp32}
    call = make_pre_norm_call(path.device, 64, 1024, widths, activation=activation, **settings)
    with path.forced():
        check_route(route, call)


@pytest.mark.parametrize("path", PRE_NORM_PATHS)
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("options", [(), (*VECTORS, "transposed")], ids=["plain", "all"])
def test_each_path_keeps_what_each_activation_needs(path, norm, activation, options):
    m = 61 if path.name in ("cpu", "decode") else 300
    call = make_pre_norm_call(
        path.device, m, 136, (392, 72), norm=norm, options=options, activation=activation
    )
    with path.forced():
        check_gradients(run, call)


@pytest.mark.parametrize("count", [1, 3, 8])
@pytest.mark.parametrize(
    "options", [(), ("norm_weight",), (*VECTORS, "zero_centered", "transposed")], ids="+".join
)
def test_several_weights_share_each_backward_path(path, norm, count, options):
    widths = RAGGED[:count]
    m = rows_for(REGROUPED, widths)
    with path.forced(backward=True):
        check_route(
            REGROUPED, make_pre_norm_call(path.device, m, 392, widths, norm=norm, options=options)
        )


@both_routes
@pytest.mark.parametrize("path", [CPU, PLANNED])
@pytest.mark.parametrize(
    ("k", "widths"),
    [(136, RAGGED), (136, (64, 0, 72)), (136, (7, 33)), (257, (72,)), (8200, (24,)), (4105, (24,))],
    ids=["nine", "one_empty", "odd_outputs", "odd_inputs", "wide", "wide_and_odd"],
)
def test_weights_that_are_awkward_to_fuse(route, path, norm, dtype, k, widths):
    m = rows_for(route, widths)
    check_route(
        route,
        make_pre_norm_call(path.device, m, k, widths, norm=norm, dtype=dtype, options=VECTORS),
    )


@both_routes
def test_weights_in_different_layouts(device, route, norm):
    call = make_pre_norm_call(
        device, rows_for(route, (64, 72)), n=(64, 72), norm=norm, options=VECTORS
    )
    call["weight"][1] = call["weight"][1].T.contiguous().T
    check_route(route, call)


@pytest.mark.parametrize(
    ("m", "wanted", "route"),
    [
        (61, ["x"], REGROUPED),
        (61, ["x", "norm_bias"], REGROUPED),
        (600, ["x", "weight"], REGROUPED),
        (600, ["x", "norm_weight"], ONE_BY_ONE),
    ],
    ids=str,
)
def test_frozen_tensors_decide_the_route(device, norm, m, wanted, route):
    check_route(route, make_pre_norm_call(device, m, norm=norm, options=VECTORS), wanted=wanted)


@pytest.mark.parametrize(
    ("m", "widths", "route"),
    [
        (16384, (8192,), REGROUPED),
        (16383, (8192,), ONE_BY_ONE),
        (16384, (8192, 8192), REGROUPED),
        (4096, (8192, 8192), ONE_BY_ONE),
    ],
    ids=str,
)
def test_further_weights_regroup_with_fewer_rows(m, widths, route):
    call = make_pre_norm_call("meta", m, 2048, widths, norm="rms", options=["norm_weight"])
    with OperatorCalls() as calls:
        gradients(run, call, unfused(call))
    assert calls.arguments.keys() & {REGROUPED, ONE_BY_ONE} == {route}


def test_a_folded_weight_passes_a_gradient_to_x(device, norm, dtype):
    call = make_pre_norm_call(device, norm=norm, dtype=dtype, options=VECTORS, activation="silu")
    upstream = correlated_upstream(call)
    assert_gradients_accurate(gradients(run, folded(call), upstream, ["x"]), call, upstream, ["x"])


@both_routes
def test_an_unused_output_and_an_absent_bias(device, route, norm):
    widths = (64, 8, 72)
    call = make_pre_norm_call(
        device, rows_for(route, widths), n=widths, norm=norm, options=VECTORS, activation="gelu"
    )
    call["bias"][0] = None
    used = call | {name: call[name][::2] for name in ("weight", "bias")}
    upstream = correlated_upstream(used)
    leaves = map_tensors(lambda tensor: tensor.detach().requires_grad_(), call)
    torch.autograd.backward(run(leaves)[::2], upstream)
    assert leaves["weight"][1].grad is None
    assert leaves["bias"][1].grad is None
    compared = [leaves["x"], *leaves["weight"][::2], leaves["norm_weight"], leaves["norm_bias"]]
    wanted = ["x", "weight", "norm_weight", "norm_bias"]
    assert_gradients_accurate([leaf.grad for leaf in compared], used, upstream, wanted)


@pytest.mark.parametrize("width", [256, 1024])
@pytest.mark.parametrize("name", ["norm_linear", "linear_norm_linear"])
def test_one_value_dominates_its_row_and_the_gradient(path, name, norm, dtype, width):
    call = OPERATIONS[name].make(path.device, 130, width, width, norm=norm, dtype=dtype)
    diagonal = 0.7 * torch.eye(width)  # Keeps the rows as they are, but rounds the products.
    call |= {key: diagonal.to(call["x"]) for key in call if key.startswith("weight")}
    call["x"][:, 0] = 3000 + 1000 * torch.rand(130)
    (output,) = unfused(call)
    with path.forced(backward=True):
        check_route(REGROUPED, call, upstream=[output / 4 + 0.01 * torch.randn_like(output)])
