"""The activations, sequences of weights and folds of norm_linear, on every path."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import freenorm
from support.baselines import ACTIVATIONS, assert_accurate, exact, unfused
from support.calls import VECTORS, folded, make_pre_norm_call, run
from support.paths import CPU, PLANNED, PRE_NORM_PATHS

OPTIONS = [*VECTORS, "zero_centered", "transposed"]


@pytest.fixture(params=PRE_NORM_PATHS)
def path(request):
    return request.param


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_activation_matches_fp64(path, dtype, activation):
    path.check(
        make_pre_norm_call(
            path.device, norm="rms", dtype=dtype, options=["bias"], activation=activation
        )
    )


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_agree_with_pytorch_on_every_finite_value(path, dtype, activation):
    every = torch.arange(-(2**15), 2**15, device=path.device).short().view(dtype)
    every = every.where(every.isfinite() & (every.abs() < 1e18), 0)
    call = make_pre_norm_call(
        path.device, 1, 8, 2**16, norm="rms", dtype=dtype, activation=activation
    )
    (output,) = path.run(call | {"x": call["x"] * 0, "bias": every})
    expected = ACTIVATIONS[activation](every.double()).to(dtype)
    torch.testing.assert_close(output[0], expected, rtol=torch.finfo(dtype).eps, atol=1e-6)


@pytest.mark.parametrize(
    "widths", [(256,), (512, 72, 72), (8, 0, 264, 8, 64, 320, 8, 16, 24)], ids=str
)
@pytest.mark.parametrize("options", [(), ("norm_weight",), OPTIONS], ids="+".join)
def test_a_sequence_of_weights_gives_a_tuple(path, norm, widths, options):
    call = make_pre_norm_call(path.device, n=widths, norm=norm, options=options)
    if "bias" in call and len(widths) > 1:
        call["bias"][0], call["bias"][2] = None, call["bias"][2].float()
    assert all(result.is_contiguous() for result in path.check(call))
    assert isinstance(freenorm.norm_linear(**call), tuple)
    assert_accurate(path.run(folded(call)), exact(call), unfused(call))


@pytest.mark.parametrize("path", [CPU, PLANNED])
def test_sequences_that_no_one_launch_takes(path, norm):
    path.check(make_pre_norm_call(path.device, n=(64,) * 9, norm=norm, options=VECTORS))
    call = make_pre_norm_call(path.device, n=(64, 72), norm=norm, options=VECTORS)
    first, second = call["weight"]
    path.check(call | {"weight": (first, second.T.contiguous().T)})
    listed = torch.nn.ParameterList(call["weight"])
    assert_accurate(run(call | {"weight": listed}), exact(call), unfused(call))


def test_folded_weights_never_go_stale(path, norm):
    call = make_pre_norm_call(path.device, norm=norm, options=VECTORS)
    parameters = [call[name].requires_grad_() for name in ("weight", *VECTORS)]
    path.check(call)[0].square().mean().backward()
    torch.optim.SGD(parameters, lr=1).step()
    path.check(call)
    for parameter in parameters:
        parameter.data.mul_(-2)
        path.check(call)


def test_a_fold_is_a_snapshot(path):
    call = make_pre_norm_call(path.device, norm="rms")
    ready = folded(call)
    before = path.run(ready)[0]
    call["weight"].zero_()
    assert torch.equal(path.run(ready)[0], before)
    assert before.any()


@pytest.mark.parametrize("path", [CPU, PLANNED])
@pytest.mark.parametrize("m", [8, 3000])
def test_autocast_normalizes_an_fp32_x_before_rounding_it(path, dtype, m):
    call = make_pre_norm_call(path.device, m, norm="layer", dtype=torch.float32, options=VECTORS)
    call["x"] += 1000  # Rounding this first would leave nothing of the signal.
    with torch.autocast(path.device, dtype):
        results = path.run(call)
        once = path.run(folded(call))
    rounded = call | {"weight": call["weight"].to(dtype)}
    assert_accurate(results, exact(rounded), unfused(rounded))
    assert_accurate(once, exact(call), unfused(rounded))


@settings(max_examples=40)
@given(
    m=st.integers(1, 700),
    k=st.integers(1, 200).map(lambda eighths: 8 * eighths),
    widths=st.lists(st.integers(1, 120).map(lambda eighths: 8 * eighths), min_size=1, max_size=3),
    kind=st.sampled_from(["rms", "layer"]),
    element=st.sampled_from([torch.bfloat16, torch.float16]),
    options=st.lists(st.sampled_from(OPTIONS), unique=True),
    fp32=st.sets(st.sampled_from(VECTORS)),
    activation=st.sampled_from(list(ACTIVATIONS)),
)
def test_random_calls_match_fp64(path, m, k, widths, kind, element, options, fp32, activation):
    torch.manual_seed(m)
    m = m % 64 + 1 if path.name == "decode" else m
    path.check(
        make_pre_norm_call(
            path.device,
            m,
            k,
            tuple(widths),
            norm=kind,
            dtype=element,
            options=options,
            fp32=fp32,
            activation=activation,
        )
    )
