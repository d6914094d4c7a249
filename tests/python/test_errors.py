"""An invalid call names its cause, and does no harm."""

import pytest
import torch

import freenorm
from support import EVERYTHING, MATRICES, VECTORS, assert_accurate, exact, make_call, unfused

TENSORS = ["weight", *VECTORS, *MATRICES]
MISTAKES = [
    *[(name, lambda t: t[..., :-1], ValueError, "has shape") for name in TENSORS],
    *[(name, lambda t: t[None], ValueError, "has shape") for name in TENSORS],
    *[(name, torch.Tensor.half, TypeError, "has dtype torch.float16") for name in TENSORS],
    *[(name, lambda t: t.to("meta"), ValueError, "is on meta") for name in TENSORS],
    *[(name, torch.Tensor.tolist, TypeError, "is a list") for name in ["x", *TENSORS]],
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


@pytest.mark.parametrize(("name", "spoil", "error", "complaint"), MISTAKES)
def test_linear_norm_names_the_argument(device, name, spoil, error, complaint):
    call = make_call(device, 8, 16, 24, norm="layer", options=EVERYTHING)
    bad = call | {name: spoil(call.get(name))}
    with pytest.raises(error, match=f"^{name} {complaint}.*; expected"):
        freenorm.linear_norm(**bad)
    with pytest.raises(error, match=f"^{name} {complaint}"):
        freenorm.explain(freenorm.linear_norm, **bad)
    assert_accurate(freenorm.linear_norm(**call), exact(call), unfused(call))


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
    with pytest.raises(TypeError, match=r"^function is .*expected one of freenorm\.linear_norm"):
        freenorm.explain(torch.relu, torch.ones(2))
