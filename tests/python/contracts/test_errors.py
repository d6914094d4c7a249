"""An invalid call names its cause, and does no harm."""

from functools import partial

import pytest
import torch

import freenorm
from support.baselines import assert_accurate, exact, unfused
from support.calls import (
    EVERYTHING,
    MATRICES,
    VECTORS,
    explain,
    folded,
    make_call,
    make_pre_norm_call,
    run,
)
from support.gradients import MLP_TENSORS
from support.linear_calls import BACKWARD_OPTIONS, make_backward_call
from support.operations import OPERATIONS


def with_more_dimensions(name, tensor):
    """A norm's parameter may have as many as the input, which here has two."""
    return tensor[None, None] if name.startswith("norm_") else tensor[None]


def mistakes_in(*names):
    return [
        (name, *mistake)
        for name in names
        for mistake in [
            (lambda t: t[..., :-1], ValueError, "has shape"),
            (partial(with_more_dimensions, name), ValueError, "has shape"),
            (torch.Tensor.half, TypeError, "has dtype torch.float16"),
            (lambda t: t.to("meta"), ValueError, "is on meta"),
            (torch.Tensor.tolist, TypeError, "is a list"),
        ]
    ]


MISTAKES = [
    *mistakes_in("weight", *VECTORS, *MATRICES),
    ("x", torch.Tensor.tolist, TypeError, "is a list"),
    ("x", torch.Tensor.long, TypeError, "has dtype torch.int64"),
    ("x", torch.Tensor.sum, ValueError, "has shape"),
    ("x", torch.Tensor.to_sparse, TypeError, "is nested or sparse"),
    ("weight", torch.Tensor.float, TypeError, "has dtype torch.float32"),
    ("residual", lambda t: t[:1], ValueError, "has shape"),
    ("norm", lambda _: "batch", ValueError, "is 'batch'"),
    ("norm", lambda _: None, ValueError, "is None"),
    ("eps", lambda _: -1e-5, ValueError, "is -1e-05"),
    ("eps", lambda _: torch.nan, ValueError, "is nan"),
    ("eps", lambda _: torch.inf, ValueError, "is inf"),
    ("eps", lambda _: None, TypeError, "is None"),
    ("return_sum", lambda _: "no", TypeError, "is 'no'"),
    ("zero_centered", lambda _: None, TypeError, "is None"),
]


def check_mistake(call, name, spoil, error, complaint):
    bad = call | {name: spoil(call.get(name))}
    for function in (run, explain):
        with pytest.raises(error, match=f"^{name} {complaint}.*; expected"):
            function(bad)
    assert_accurate(run(call), exact(call), unfused(call))


@pytest.mark.parametrize(("name", "spoil", "error", "complaint"), MISTAKES)
def test_linear_norm_names_the_argument(device, name, spoil, error, complaint):
    call = make_call(device, 8, 16, 24, norm="layer", options=EVERYTHING)
    check_mistake(call, name, spoil, error, complaint)


@pytest.mark.parametrize(
    ("name", "spoil", "error", "complaint"),
    [
        *mistakes_in("weight1", "weight2", "bias1", "bias2"),
        *[row for row in MISTAKES if row[0] not in ("weight", "bias", "post_residual")],
        ("activation", lambda _: "tanh", ValueError, "is 'tanh'"),
    ],
)
def test_linear_norm_linear_names_the_argument(device, name, spoil, error, complaint):
    call = OPERATIONS["linear_norm_linear"].make(
        device, 8, 16, 24, norm="layer", options=EVERYTHING
    )
    check_mistake(call, name, spoil, error, complaint)


@pytest.mark.parametrize(
    ("name", "spoil", "error", "complaint"),
    [
        *[row for row in MISTAKES if row[0] in ("x", "bias", "residual")],
        *mistakes_in("weight")[:-1],  # A list is taken for several weights.
        ("weight", lambda _: None, TypeError, "is a NoneType"),
        ("activation", lambda _: "tanh", ValueError, "is 'tanh'"),
    ],
)
def test_linear_names_the_argument(device, name, spoil, error, complaint):
    call = OPERATIONS["linear"].make(device, 8, 16, 24, options=EVERYTHING)
    check_mistake(call, name, spoil, error, complaint)


def test_linear_takes_no_residual_beside_an_activation():
    call = OPERATIONS["linear"].make("cpu", 8, 16, 24, options=EVERYTHING) | {"activation": "relu"}
    with pytest.raises(ValueError, match=r"^residual is given; expected None, as activation is"):
        run(call)


MLP_MISTAKES = [
    *mistakes_in(*MLP_TENSORS),
    *[row for row in MISTAKES if row[0] not in ("weight", "bias", *MATRICES, "return_sum")],
    ("gate_weight", lambda t: t[:-1], ValueError, "has shape"),
    ("gate_weight", torch.Tensor.float, TypeError, "has dtype torch.float32"),
    ("activation", lambda _: "swiglu", ValueError, "is 'swiglu'"),
]


@pytest.mark.parametrize(
    ("name", "spoil", "error", "complaint"),
    [
        *MLP_MISTAKES,
        ("add_input", lambda _: 1, TypeError, "is 1"),
        ("down_weight", lambda t: t[:1], ValueError, "has shape"),
    ],
)
def test_norm_mlp_names_the_argument(name, spoil, error, complaint):
    options = VECTORS if name != "down_weight" else ()  # Its bias would be blamed first.
    call = OPERATIONS["norm_mlp"].make("cpu", 8, 16, 24, norm="layer", gated=True, options=options)
    check_mistake(call, name, spoil, error, complaint)


@pytest.mark.parametrize(
    ("name", "spoil", "error", "complaint"),
    [*MLP_MISTAKES, *[row for row in MISTAKES if row[0] in ("residual", "return_sum")]],
)
def test_mlp_norm_names_the_argument(name, spoil, error, complaint):
    call = OPERATIONS["mlp_norm"].make("cpu", 8, 16, 24, norm="layer", options=EVERYTHING)
    check_mistake(call, name, spoil, error, complaint)


@pytest.mark.parametrize(
    ("name", "spoil", "error", "complaint"),
    [
        *[row for row in MLP_MISTAKES if row[0] in ("x", "activation", *MLP_TENSORS)],
        *[row for row in MISTAKES if row[0] == "residual"],
    ],
)
def test_mlp_names_the_argument(name, spoil, error, complaint):
    call = OPERATIONS["mlp"].make("cpu", 8, 16, 24, gated=True, options=EVERYTHING)
    check_mistake(call, name, spoil, error, complaint)


@pytest.mark.parametrize("name", ["norm_mlp", "mlp_norm", "mlp"])
def test_a_gates_bias_needs_its_weight(name):
    call = OPERATIONS[name].make("cpu", 8, 16, 24, norm="rms", gated=False)
    check_mistake(call, "gate_bias", lambda _: torch.ones(24), ValueError, "is given")


@pytest.mark.parametrize(
    ("name", "spoil", "error", "complaint"),
    [
        *mistakes_in("normalized", "rstd", "norm_weight", "grad_sum"),
        *mistakes_in("weight")[1:],  # A narrower weight is valid in itself.
        *[row for row in MISTAKES if row[0] in ("norm", "zero_centered")],
        *[("grad_output", *row[1:]) for row in MISTAKES if row[0] == "x"],
        ("weight", torch.Tensor.t, ValueError, "has shape"),
        ("rstd", torch.Tensor.bfloat16, TypeError, "has dtype torch.bfloat16"),
        ("rstd", lambda _: None, TypeError, "is a NoneType"),
        ("normalized", lambda _: None, TypeError, "is a NoneType"),
    ],
)
def test_linear_norm_backward_names_the_argument(device, name, spoil, error, complaint):
    call = make_backward_call(device, 8, 16, 24, norm="layer", options=BACKWARD_OPTIONS)
    check_mistake(call, name, spoil, error, complaint)


@pytest.mark.parametrize(
    ("name", "spoil", "error", "complaint"),
    [
        *[
            row
            for row in MISTAKES
            if row[0] not in (*MATRICES, "return_sum") and row[3] != "is a list"
        ],
        ("activation", lambda _: "tanh", ValueError, "is 'tanh'"),
        ("activation", lambda _: torch.relu, ValueError, "is <built-in"),
        ("weight", lambda _: [], ValueError, "is an empty sequence"),
        ("weight", lambda _: None, TypeError, "is a NoneType"),
        ("bias", lambda bias: [bias], TypeError, "is a list"),
    ],
)
def test_norm_linear_names_the_argument(device, name, spoil, error, complaint):
    call = make_pre_norm_call(device, 8, 16, 24, norm="layer", options=VECTORS)
    check_mistake(call, name, spoil, error, complaint)


@pytest.mark.parametrize("function", [freenorm.norm_linear, freenorm.fold])
@pytest.mark.parametrize(
    ("name", "spoil", "error", "complaint"),
    [
        ("weight", lambda w: [w[0], w[1].T], ValueError, r"weight\[1\] has shape"),
        ("weight", lambda w: [w[0], w[1].half()], TypeError, r"weight\[1\] has dtype"),
        ("weight", lambda w: [w[0][0], w[1]], ValueError, r"weight\[0\] has shape"),
        ("bias", lambda b: b[::-1], ValueError, r"bias\[0\] has shape"),
        ("bias", lambda b: b[:1], ValueError, "bias has 1 entries"),
        ("bias", lambda b: b[0], TypeError, "bias is a Tensor"),
        ("norm_weight", lambda gain: gain[1:], ValueError, "norm_weight has shape"),
    ],
)
def test_a_mistake_in_a_sequence_is_located(function, name, spoil, error, complaint):
    call = make_pre_norm_call("cpu", 8, 16, (24, 8), norm="layer", options=VECTORS)
    if function is freenorm.fold:
        del call["x"], call["activation"]
    with pytest.raises(error, match=f"^{complaint}"):
        function(**call | {name: spoil(call[name])})


def test_a_folded_weight_takes_no_second_opinion():
    call = make_pre_norm_call("cpu", 8, 16, (24, 8), norm="layer", options=VECTORS)
    ready = folded(call)
    mistakes = [
        *[({name: call[name]}, ValueError, f"{name}.* is given with a folded") for name in VECTORS],
        ({"norm": "rms"}, ValueError, "was folded for norm 'layer'"),
        ({"x": call["x"].half()}, TypeError, "was folded in torch.bfloat16"),
        ({"x": call["x"][:, :8]}, ValueError, r"weight\[0\] has shape"),
        ({"weight": [ready["weight"][0], call["weight"][1]]}, TypeError, "expected a FoldedLinear"),
    ]
    for change, error, complaint in mistakes:
        with pytest.raises(error, match=complaint):
            run(ready | change)


@pytest.mark.gpu
def test_a_weight_left_on_the_cpu():
    call = make_call("cuda", norm="rms")
    with pytest.raises(ValueError, match=r"^weight is on cpu; expected cuda:0"):
        freenorm.linear_norm(**call | {"weight": call["weight"].cpu()})


@pytest.mark.parametrize("function", [freenorm.rms_norm, freenorm.layer_norm])
@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("weight", torch.ones(3), ValueError),
        ("weight", torch.ones(8, dtype=torch.float64), TypeError),
        ("residual", torch.ones(8), ValueError),
        ("eps", -1, ValueError),
    ],
)
def test_norms_name_the_argument(function, name, value, error):
    with pytest.raises(error, match=f"^{name} "):
        function(torch.ones(2, 8), **{name: value})


def test_explain_takes_only_our_functions():
    with pytest.raises(TypeError, match=r"^function is .*expected one of .*freenorm\.linear_norm,"):
        freenorm.explain(torch.relu, torch.ones(2))
