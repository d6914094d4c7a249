"""Around side effects and changes of mode, the backend is right or leaves a norm alone."""

import math
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils import checkpoint

import freenorm
from support.backend import WIDTH, Block, autocast, check, functions, residual_block, rows

pytest_plugins = ["support.compile_fixtures"]
pytestmark = pytest.mark.usefixtures("traced_graphs")


def sum_in_place(m, x):
    total = m.a(x)
    total += x
    return m.norm(total)


def sum_into_the_residual(m, x):
    residual = x.sin()
    alias = residual.view(-1)
    residual += m.a(x)
    return m.norm(residual), alias


def sum_through_an_old_name(m, x):
    total = m.a(x)
    total.add_(x)
    return m.norm(total)


def write_in_between(m, x):
    x = x + 1
    y = F.rms_norm(x * 2, [WIDTH])
    first, weight = m.a(y), m.b.weight + 0
    weight[0] = 1
    return first, F.linear(y, weight)


def residual_written_in_between(m, x):
    residual = x + 1
    total = m.a(x) + residual
    residual.mul_(2)
    return m.norm(total), residual


def input_written_later(m, x):
    x = x + 1
    x += m.a((x - x.mean(-1, True)) / ((x - x.mean(-1, True)).pow(2).mean(-1, True) + 1).sqrt())
    return x


def result_written_later(m, x):
    return m.norm(m.a(x)).mul_(2)


def norm_without_gradients(m, x):
    with torch.no_grad():
        y = m.norm(x)
    return m.a(y)


def norm_outside_autocast(m, x):
    with autocast():
        y = m.a(x)
    return m.b(m.norm(y.float()).cos())


def product_needed_too(m, x):
    y = m.a(x)
    return m.norm(y + x), y


def late_weight(m, x):
    y = m.norm(x)
    first = m.a(y)
    return first, F.linear(y, m.b.weight * first.mean())


def permuted_residual(m, x):
    total = x.transpose(0, 1).contiguous().transpose(0, 1) + m.a(x)
    return m.norm(total), total.transpose(0, 1).view(-1)


def input_reshaped_later(m, x):
    x = x + 1
    return m.a(m.norm(x)), x.transpose_(0, 1)


def weight_transposed_later(m, x):
    weight = m.a.weight[:8] + 0
    return F.linear(m.norm(x), weight), weight.t_()


def input_of_the_layer_reshaped_later(m, x):
    x = x + 1
    return m.norm(m.a(x)), x.unsqueeze_(0)


def residual_reshaped_later(m, x):
    residual = x[0] + 1
    return m.norm(m.a(x[:1]) + residual), torch.ops.aten.unsqueeze_.default(residual, 0)


def input_reshaped_earlier(m, x):
    return m.a(m.norm((x + 1).unsqueeze_(0)))


def gate_written_through_an_alias(m, x):
    y = m.a(m.norm(x))
    return y.float().sigmoid_() * y


def product_added_again(m, x):
    x = x + 1
    y = m.a(x)
    x.mul_(2)
    return m.norm(y + x) + y


def table_renormalized_in_between(m, x):
    table = m.a.weight + 0
    y = F.linear(x, table)
    return m.norm(y + F.embedding(x[..., 0].long().clamp(0, 3), table, max_norm=0.1))


def broken_graph(m, x):
    y = m.norm(m.a(x))
    torch._dynamo.graph_break()
    return m.c(m.rms(y))


# The wiring, and what each norm becomes or a part of the reason that it does not.
CASES = [
    (sum_in_place, ["linear_norm"]),
    (sum_into_the_residual, "writes in place"),
    (sum_through_an_old_name, "in between"),
    (write_in_between, "in between"),
    (residual_written_in_between, "in between"),
    (input_written_later, "later written"),
    (result_written_later, ["linear_norm"]),
    (norm_without_gradients, "change of mode"),
    (norm_outside_autocast, "change of mode"),
    (product_needed_too, "another user"),
    (late_weight, "computed after"),
    (permuted_residual, "not contiguous"),
    (input_reshaped_earlier, ["norm_linear"]),
    (broken_graph, ["linear_norm", "norm_linear"]),
]
# Hazards in programs that autograd refuses.
INFERENCE_CASES = [
    (input_reshaped_later, "shape is later changed"),
    (weight_transposed_later, "shape is later changed"),
    (input_of_the_layer_reshaped_later, "shape is later changed"),
    (residual_reshaped_later, "shape is later changed"),
    (gate_written_through_an_alias, "writes in place"),
    (product_added_again, "another user"),
    (table_renormalized_in_between, "in between"),
]


@pytest.mark.parametrize(
    ("wiring", "expected", "context"),
    [
        pytest.param(*case, context, id=case[0].__name__)
        for table, context in ((CASES, nullcontext), (INFERENCE_CASES, torch.no_grad))
        for case in table
    ],
)
def test_the_program_keeps_its_meaning(wiring, expected, context):
    report = check(Block(wiring), rows(), context=context, fullgraph=wiring is not broken_graph)
    if isinstance(expected, str):
        assert functions(report) == [None]
        assert expected in report.left[0].reason
    else:
        assert functions(report) == expected


def test_without_gradients_an_input_may_be_written_later():
    report = check(Block(input_written_later), rows(), context=torch.inference_mode)
    assert functions(report) == ["norm_linear"]


def test_autocast_keeps_fp32_parameters_and_an_fp32_sum():
    report = check(Block(residual_block), rows(), context=autocast, tolerance=0.03)
    assert functions(report) == ["linear_norm_linear"]


def test_autocast_may_begin_inside_the_graph():
    model = Block(autocast()(residual_block))
    assert functions(check(model, rows(), tolerance=0.03)) == ["linear_norm_linear"]


def test_autocast_does_not_round_a_result_that_is_the_next_residual():
    def wiring(m, x):
        y = m.norm(30 * x + m.a(x))
        return y, y + m.b(y)

    model, x = Block(autocast()(wiring)), rows()
    assert functions(check(model, x, tolerance=0.03)) == ["linear_norm"]
    assert torch.compile(model, backend="freenorm")(x)[0].dtype == torch.float32
    torch.testing.assert_close(
        torch.compile(model, backend="freenorm")(x)[0], model(x)[0], rtol=0, atol=1e-3
    )


@pytest.mark.parametrize("add", [torch.add, torch.Tensor.add_], ids=["promoted", "in_place"])
@pytest.mark.parametrize("stream", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
def test_under_autocast_a_sum_after_a_layer_has_the_dtype_of_eager_mode(add, stream):
    def wiring(m, x):
        x, rounded = (x * 30).to(stream), x.bfloat16()
        mlp = m.c(F.gelu(m.b(F.rms_norm(rounded, [WIDTH]))))
        return add(F.rms_norm(m.a(x), [WIDTH]).bfloat16(), x), add(mlp, x)

    with torch.no_grad():
        report = check(Block(wiring), rows(), context=autocast, tolerance=0.01)
    assert functions(report) == ["norm_mlp", "linear_norm"]


@pytest.mark.parametrize(
    ("is_training", "function"), [(True, "linear_norm"), (False, "linear_norm_linear")]
)
def test_dropout_after_a_norm_is_fused_over_only_if_it_is_off(is_training, function):
    drop = partial(F.dropout, p=0.5, training=is_training)
    model = Block(lambda m, x: m.b(drop(m.norm(x + drop(m.a(x))))))
    assert functions(check(model, rows())) == [function]


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_region_is_fused_and_computed_again(reentrant):
    model = Block(partial(checkpoint.checkpoint, residual_block, use_reentrant=reentrant))
    compiled = torch.compile(model, backend="freenorm", fullgraph=True)
    x, saved = rows().requires_grad_(), []
    with freenorm.record_fusions() as report:
        compiled(x)
    with torch.autograd.graph.saved_tensors_hooks(lambda y: saved.append(y) or y, lambda y: y):
        (found,) = torch.autograd.grad(compiled(x).sum(), x)
    assert functions(report) == ["linear_norm_linear"]
    assert {y.data_ptr() for y in saved} <= {y.data_ptr() for y in (x, *model.parameters())}
    torch.testing.assert_close(found, *torch.autograd.grad(residual_block(model, x).sum(), x))


def test_one_graph_serves_every_size(traced_graphs):
    def wiring(m, x):
        y = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + m.norm.eps)
        return residual_block(m, m.a(y).view(y.size(0), y.size(1), -1))

    model = Block(wiring)
    assert functions(check(model, rows(3, 5), dynamic=True)) == [
        "norm_linear",
        "linear_norm_linear",
    ]
    count = len(traced_graphs)
    check(model, rows(70, 300), dynamic=True)
    assert len(traced_graphs) == count


def test_a_symbolic_eps_may_change_between_calls():
    model = Block(lambda m, x: m.a(x * torch.rsqrt(x.pow(2).mean(-1, True) + m.norm.eps)))
    for eps in (0.1, 3.0):
        model.norm.eps = eps
        assert functions(check(model, rows(), dynamic=True)) == ["norm_linear"]


def test_a_symbolic_constant_of_an_activation_may_change_between_calls(traced_graphs):
    model = Block(lambda m, x: (y := m.a(m.norm(x))) * torch.sigmoid(math.sqrt(m.slope) * y))
    for model.slope, activation in ((1.0, "silu"), (3.0, None)):
        check(model, rows(), dynamic=True)
        (call,) = (node for node in traced_graphs[-1].graph.nodes if "activation" in node.kwargs)
        assert call.kwargs["activation"] == activation
