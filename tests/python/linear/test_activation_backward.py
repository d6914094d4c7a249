"""An activation's backward pass outside an MLP: its operator, and its place in autograd."""

import pytest
import torch

from freenorm._calls.links import NormLinear
from freenorm._calls.stages import Linears
from freenorm._ops import operators
from support.baselines import ACTIVATIONS, assert_accurate
from support.calls import VECTORS, make_pre_norm_call, misaligned, run, without
from support.gradients import (
    OperatorCalls,
    assert_equal,
    assert_gradients_accurate,
    check_gradients,
    correlated_upstream,
    forward,
)
from support.mlp import ACTIVATION_BACKWARD
from support.operations import OPERATIONS
from support.paths import CPU, PLANNED, Path, kernels_run
from support.runtime import assert_repeats_beside_a_busy_stream

pytestmark = pytest.mark.usefixtures("through_the_operators")

each_device = pytest.mark.parametrize("path", [CPU, PLANNED])
each_activation = pytest.mark.parametrize("activation", list(ACTIVATIONS)[1:])
each_function = pytest.mark.parametrize("name", ["norm_linear", "linear_norm_linear"])
# One for each kind of operands that the kernel reads.
KINDS = {
    "plain": {"gated": False, "activation": "gelu"},
    "gated": {"gated": True, "activation": "silu"},
    "masked": {"gated": False, "activation": "leaky_relu", "masked": True},
}
each_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)


@each_device
@pytest.mark.parametrize("n", [264, 257], ids=["aligned", "odd"])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_the_operator_matches_fp64(path, activation, n, dtype):
    masks = [{"gated": False, "masked": True}] if activation in ("relu", "leaky_relu") else []
    for kind in [{"gated": False}, {"gated": True}, *masks]:
        for sums in (False, True):
            settings = {"activation": activation, "dtype": dtype, "sums": sums, **kind}
            ACTIVATION_BACKWARD.check(
                path, ACTIVATION_BACKWARD.make(path.device, 130, n, **settings)
            )


@each_device
@each_kind
@pytest.mark.parametrize(
    "shape", [(0, 264), (5, 0), (2, 3), (1, 8), (4099, 8), (70, 33000)], ids=str
)
def test_the_operator_takes_any_shape(path, kind, shape):
    ACTIVATION_BACKWARD.check(path, ACTIVATION_BACKWARD.make(path.device, *shape, **kind))


def padded(tensor):
    return torch.cat([tensor, tensor[:, :8]], dim=1)[:, :-8]


@each_kind
@pytest.mark.parametrize(
    "layout",
    [misaligned, padded, lambda it: it.T.contiguous().T],
    ids=["misaligned", "padded", "transposed"],
)
@each_device
def test_the_operator_takes_each_operand_in_any_layout(path, kind, layout):
    call = ACTIVATION_BACKWARD.make(path.device, 130, 264, **kind)
    expected = ACTIVATION_BACKWARD.check(path, call)
    grad, inputs, *rest = ACTIVATION_BACKWARD.arguments(call, [])
    for operands in [(layout(grad), inputs), (grad, [*map(layout, inputs)])]:
        found = ACTIVATION_BACKWARD.launch((*operands, *rest))
        assert all(each.is_contiguous() for each in found)
        torch.testing.assert_close(found, expected, rtol=2**-7, atol=1e-4)


@pytest.mark.gpu
@each_kind
def test_the_sums_count_each_row_once_and_have_the_same_bits_on_every_run(kind):
    call = ACTIVATION_BACKWARD.make("cuda", 20003, 776, **kind)
    expected = ACTIVATION_BACKWARD.check(Path("fastest"), call)
    arguments = ACTIVATION_BACKWARD.arguments(call, [])
    repeated = assert_repeats_beside_a_busy_stream(lambda: ACTIVATION_BACKWARD.launch(arguments))
    assert_equal(list(repeated), expected)


@pytest.mark.gpu
def test_the_operator_names_an_operand_that_does_not_fit():
    grad, (up,), gelu, _ = ACTIVATION_BACKWARD.arguments(
        ACTIVATION_BACKWARD.make("cuda", 5, 24, **KINDS["plain"]), []
    )
    for inputs, message in [
        ([up[:4]], r"up.preactivation has shape \[4, 24\]; expected \[5, 24\]"),
        ([up.half()], "up.preactivation is fp16; expected bf16 like grad_output"),
        ([up <= 0], "is_cut is present; expected it only with kRelu or kLeakyRelu"),
    ]:
        with pytest.raises((RuntimeError, ValueError), match=message):
            operators.activation_backward(grad, inputs, gelu, None)


def make_call(name, device, activation, **settings):
    """Only the last linear layer has a bias."""
    settings = {"norm": "layer", "options": VECTORS, "activation": activation} | settings
    return without(OPERATIONS[name].make(device, 300, **settings), "bias1")


def backward_calls(call, **choices):
    backward, upstream = forward(run, call, **choices), correlated_upstream(call)
    with OperatorCalls() as calls:
        backward(upstream)
    return calls


@each_function
@each_activation
def test_one_operator_gives_the_derivative_and_the_sums(name, activation):
    call = make_call(name, "cpu", activation)
    order, plain = (backward_calls(it).order for it in (call, call | {"activation": None}))
    assert set(order) - set(plain) - {"detach"} == {"activation_backward"}
    assert order.count("activation_backward") == 1
    assert set(plain) - set(order) >= {"sum"}


@pytest.mark.parametrize(
    ("options", "wanted", "has_sums"),
    [
        ((), ["x", "weight"], False),
        (["bias"], ["x", "weight"], False),
        (["bias"], ["bias"], True),
        (["norm_bias"], ["weight"], True),
    ],
    ids=str,
)
def test_the_sums_are_taken_only_if_a_gradient_needs_them(options, wanted, has_sums):
    calls = backward_calls(make_call("norm_linear", "cpu", "gelu", options=options), wanted=wanted)
    assert calls.named["activation_backward"]["sums_dtype"] == (torch.float32 if has_sums else None)
    assert "sum" not in calls.order


@pytest.mark.parametrize("activation", ["relu", "silu"])
def test_each_of_several_layers_gets_its_own_sums(device, activation):
    settings = {"norm": "layer", "options": VECTORS, "activation": activation}
    call = make_pre_norm_call(device, 300, 136, (64, 0, 33), **settings)
    assert "activation_backward" in check_gradients(run, call)


def test_a_gate_that_was_traced_below_autograd_takes_the_operator(device):
    call = ACTIVATION_BACKWARD.make(device, 130, 72, sums=False, **KINDS["gated"])
    upstream, _, silu, _ = ACTIVATION_BACKWARD.arguments(call, [])
    # With these weights, the layers' products are the two halves of x.
    x = torch.cat([call["up"], call["gate"]], dim=1).requires_grad_()
    weights = list(torch.eye(144).to(x.device, x.dtype).chunk(2))
    link = NormLinear(Linears(weights, []), [], activation=silu, is_gated=True)
    (output,) = operators.norm_linear(x, link, [], False).outputs
    with OperatorCalls() as calls:
        (grad,) = torch.autograd.grad(output, x, upstream)
    assert "activation_backward" in calls.order
    wide = call | {name: call[name].double() for name in ("x", "up", "gate")}
    assert_accurate(grad.chunk(2, dim=1), *map(ACTIVATION_BACKWARD.unfused, (wide, call)))


@pytest.mark.parametrize("activation", ["relu", "gelu"])
def test_a_batch_of_gradients_takes_no_loop(device, activation):
    call = make_call("norm_linear", device, activation, options=())
    x, (upstream,) = call["x"].requires_grad_(), correlated_upstream(call)
    (output,), batch = run(call), torch.stack([upstream, -upstream, 2 * upstream]).detach()
    with OperatorCalls() as calls:
        grads = torch.vmap(lambda grad: torch.autograd.grad(output, x, grad)[0])(batch)
    assert [name for name in calls.order if name in calls.arguments] == [
        "norm",
        "linear_norm_backward",
    ]
    for found, grad in zip(grads, batch, strict=True):
        assert_gradients_accurate([found], call, [grad], ["x"])


@pytest.mark.gpu
@each_function
@each_activation
def test_our_kernel_runs_in_place_of_pytorchs(name, activation, dtype):
    call = make_call(name, "cuda", activation, dtype=dtype)
    upstream = correlated_upstream(call)
    check_gradients(run, call, upstream)

    def kernels_of(call):
        backward = forward(run, call)
        return set(kernels_run(lambda: backward(upstream)))

    kernels, plain = kernels_of(call), kernels_of(call | {"activation": None})
    # The activation adds only our kernel, and the bias needs no reduction of PyTorch's.
    added = [each for each in kernels - plain if "add_parts_kernel" not in each]
    assert ["activation_backward_kernel" in each for each in added] == [True], added
    assert any("reduce_kernel" in each for each in plain - kernels)
