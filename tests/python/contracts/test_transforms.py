"""Forward-mode derivatives, torch.func and torch.jit.trace, on calls that the kernels take."""

from typing import NamedTuple

import pytest
import torch
from torch.autograd import forward_ad

from support import attention as attention_support
from support import attention_loop, baselines
from support import calls as support
from support.gradients import OperatorCalls, assert_equal
from support.operations import FUNCTIONS, OPERATIONS

SUBJECTS = [*FUNCTIONS, "attention"]
JIT_TRACEABLE = ["norm_linear", "norm_mlp"]
JIT_REFUSED = [name for name in SUBJECTS if name not in (*JIT_TRACEABLE, "norm")]


class Subject(NamedTuple):
    """Two functions of one input, and a value for it."""

    ours: object
    exact: object
    x: torch.Tensor


@pytest.fixture(params=SUBJECTS)
def subject(request, hopper, norm):
    if request.param == "attention":
        call = attention_support.make_call(hopper, dense=(2, 9), keys=20, pre_norm=norm)
        name, run, unfused = "q", attention_support.run, attention_loop.unfused
    else:
        settings = {"norm": norm, "options": support.VECTORS, "activation": "gelu"}
        call = OPERATIONS[request.param].make(hopper, 16, **settings)
        name, run, unfused = "x", support.run, baselines.unfused
    wide = support.map_tensors(torch.Tensor.double, call)
    return Subject(
        lambda x: run(call | {name: x})[0], lambda x: unfused(wide | {name: x})[0], call[name]
    )


def tangent(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.cos()))).tangent


def jvp(function, x):
    return torch.func.jvp(function, (x,), (x.cos(),))[1]


def grad(function, x):
    return torch.func.grad(lambda each: function(each).softmax(-1)[..., ::2].sum())(x)


def grad_of_each_sample(function, x):
    return torch.vmap(lambda each: grad(function, each))(torch.stack([x, -x]))


def assert_near(found, truth):
    assert (found - truth).norm() < 0.03 * truth.norm()


@pytest.mark.parametrize("transform", [tangent, jvp, grad, grad_of_each_sample])
def test_a_derivative_that_the_kernels_lack_is_right(subject, transform):
    assert_near(transform(subject.ours, subject.x), transform(subject.exact, subject.x.double()))


@pytest.mark.parametrize("transform", [tangent, jvp, grad])
def test_it_is_right_when_compiled(subject, transform):
    torch.compiler.reset()
    compiled = torch.compile(lambda x: transform(subject.ours, x), backend="aot_eager")
    assert_near(compiled(subject.x), transform(subject.exact, subject.x.double()))


def test_vmap_alone_keeps_the_kernels(subject):
    batch = torch.stack([subject.x, -subject.x]).requires_grad_()
    with OperatorCalls() as calls:
        torch.vmap(subject.ours)(batch)
    assert calls.arguments


needs_jit = pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="no torch.jit.trace")


@needs_jit
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("subject", JIT_TRACEABLE, indirect=True)
def test_a_jit_trace_follows_its_input(subject):
    x = subject.x.clone().requires_grad_()
    traced = torch.jit.trace(subject.ours, x, check_trace=False)
    assert_equal(traced(-x), subject.ours(-x))


@needs_jit
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("subject", JIT_REFUSED, indirect=True)
def test_a_jit_trace_refuses_an_operator_with_optional_results(subject):
    with pytest.raises(RuntimeError, match=r"unsupported output type: Tensor\?.*freenorm::"):
        torch.jit.trace(subject.ours, subject.x.clone().requires_grad_(), check_trace=False)
