"""Forward-mode derivatives, torch.func and torch.jit.trace, on calls that the kernels take."""

from typing import NamedTuple

import pytest
import torch
from torch.autograd import forward_ad

from support.calls import VECTORS, map_tensors, run
from support.gradients import OperatorCalls, assert_equal
from support.operations import ATTENTION, FUNCTIONS, OPERATIONS

SUBJECTS = [*FUNCTIONS, "flash_norm_attention"]


class Subject(NamedTuple):
    """Two functions of one input, and a value for it."""

    ours: object
    exact: object
    x: torch.Tensor


@pytest.fixture(params=SUBJECTS)
def subject(request, hopper, norm):
    operation = OPERATIONS[request.param]
    settings = {"m": 16, "options": VECTORS, "activation": "gelu"}
    if request.param in ATTENTION:
        settings = {"dense": (2, 9), "keys": 20}
    call, name = operation.make(hopper, norm=norm, **settings), operation.input
    wide, unfused = map_tensors(torch.Tensor.double, call), operation.unfused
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
def test_a_derivative_that_the_kernels_lack_is_right_when_compiled(subject, transform):
    torch.compiler.reset()
    compiled = torch.compile(lambda x: transform(subject.ours, x), backend="aot_eager")
    assert_near(compiled(subject.x), transform(subject.exact, subject.x.double()))


def test_vmap_alone_keeps_the_kernels(subject):
    batch = torch.stack([subject.x, -subject.x]).requires_grad_()
    with OperatorCalls() as calls:
        torch.vmap(subject.ours)(batch)
    assert calls.arguments


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="no torch.jit.trace")
@pytest.mark.filterwarnings("ignore")
def test_a_jit_trace_follows_its_input(subject):
    x = subject.x.clone().requires_grad_()
    traced = torch.jit.trace(subject.ours, x, check_trace=False)
    assert_equal(traced(-x), subject.ours(-x))


@pytest.mark.parametrize("name", ["x", "weight"])
def test_a_subclass_sees_the_operator_in_its_torch_function(hopper, name):
    seen = []

    class Watching(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            seen.append(str(function))
            return super().__torch_function__(function, types, args, kwargs or {})

    call = OPERATIONS["linear_norm"].make(hopper, 16, norm="rms")
    (result,) = run(call | {name: call[name].as_subclass(Watching).requires_grad_()})
    assert "freenorm._linear_norm.default" in seen
    assert type(result) is Watching
    assert result.grad_fn is not None
