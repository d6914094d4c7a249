"""A block's options under higher derivatives, transforms, tracers and nested tensors."""

import pytest
import torch

import freenorm
from support.blocks import EVERYTHING, FEATURES, OPERATORS, make_block, seed_generator
from support.calls import map_tensors, misaligned
from support.gradients import OperatorCalls, assert_equal, results_and_gradients
from support.paths import CPU, PLANNED

on_the_operators = pytest.mark.parametrize("path", [OPERATORS, PLANNED])
on_each_path = pytest.mark.parametrize("path", [CPU, OPERATORS, PLANNED])
WITHOUT_DROPOUT = [each for each in EVERYTHING if each != "dropout"]
# Between them, these have every backward link.
SUBJECTS = ["layer_norm", "linear_norm", "linear_norm_linear", "linear", "sandwich_mlp"]


def assert_near(found, expected):
    for result, truth in zip(found, expected, strict=True):
        assert (result - truth).norm() <= 0.03 * truth.norm()


@pytest.mark.parametrize("path", [CPU, OPERATORS])
@pytest.mark.parametrize("features", [EVERYTHING, ["token_scale", "sample_weight"]], ids=len)
@pytest.mark.parametrize("name", FEATURES)
def test_two_orders_against_finite_differences(path, name, features):
    block = make_block(name, "cpu", features, rows=(2, 2), k=3, n=5, dtype=torch.float64)
    leaves = [block.call[each].clone().requires_grad_() for each in block.tensors]

    def function(*tensors):
        return block.run(block.call | dict(zip(block.tensors, tensors, strict=True)))

    with path.forced():
        assert torch.autograd.gradcheck(function, leaves, fast_mode=True)
        assert torch.autograd.gradgradcheck(function, leaves, fast_mode=True)


@on_the_operators
@pytest.mark.parametrize("name", SUBJECTS)
def test_second_order_gradients_in_16_bits(path, name):
    block = make_block(name, path.device, n=136)
    _, upstream = block.upstream()

    def first_order(function):
        def grad_x(call):
            results = function(call)
            grads = [grad.to(each.dtype) for grad, each in zip(upstream, results, strict=True)]
            return torch.autograd.grad(results, call["x"], grads, create_graph=True)

        return grad_x

    direction, wanted = (
        [torch.randn_like(block.call["x"])],
        ["x", "branch_scale"][name == "linear" :],
    )
    block.call["x"].requires_grad_()
    wide = map_tensors(torch.Tensor.double, block.call)
    truths = results_and_gradients(first_order(block.written_out), wide, direction, wanted)
    assert_near(block.step(path, direction, wanted, first_order(block.run)), truths)


def jvp(function, x):
    return torch.func.jvp(function, (x,), (x.cos(),))[1]


def grad(function, x):
    return torch.func.grad(lambda each: function(each).softmax(-1)[..., ::2].sum())(x)


@on_each_path
@pytest.mark.parametrize("transform", [jvp, grad])
@pytest.mark.parametrize("name", ["linear_norm", "norm_mlp"])
def test_a_derivative_that_the_kernels_lack_is_right(path, name, transform):
    block = make_block(name, path.device, n=32)
    wide = map_tensors(torch.Tensor.double, block.call)
    with path.forced():
        found = transform(lambda x: block.run(block.call | {"x": x})[0], block.call["x"])
    assert_near([found], [transform(lambda x: block.written_out(wide | {"x": x})[0], wide["x"])])


@on_the_operators
@pytest.mark.parametrize("varies", ["x", "branch_scale"])
@pytest.mark.parametrize("name", ["layer_norm", "linear", "norm_mlp"])
def test_vmap_keeps_each_samples_vectors(path, name, varies):
    block = make_block(name, path.device, WITHOUT_DROPOUT, n=32)
    batch = torch.stack([block.call[varies], block.call[varies].flip(0)])

    def function(each):
        return block.unseeded(block.call | {varies: each})[0]

    with path.forced():
        assert_equal(torch.vmap(function)(batch), torch.stack([function(each) for each in batch]))


@on_the_operators
def test_vmap_with_vectors_for_all_rows_is_one_call(path):
    block = make_block("linear_norm", path.device, ["layer_scale", "branch_norm", "return_fp32"])
    with path.forced():
        with OperatorCalls() as calls:
            found = torch.vmap(lambda x: block.unseeded(block.call | {"x": x}))(block.call["x"])
        assert_equal(found, block.unseeded(block.call))
    assert calls.order.count("linear_norm") == 1


@on_the_operators
@pytest.mark.parametrize("name", ["linear_norm", "norm_mlp"])
def test_one_graph_serves_any_batch_and_length(path, name):
    torch.compiler.reset()
    compiled = None
    for index, rows in enumerate([(3, 50), (5, 7)]):
        block = make_block(name, path.device, rows=rows, is_autocast=True)
        if compiled is None:
            compiled = torch.compile(
                block.unseeded, fullgraph=True, dynamic=True, backend="aot_eager"
            )

        def seeded(call, compiled=compiled):
            seed_generator(call["x"].device)
            return compiled(call)

        with torch._dynamo.config.patch(error_on_recompile=index > 0):
            block.check(path, function=seeded, is_rough=True)


@pytest.mark.usefixtures("through_the_operators")
def test_a_plain_fp32_stream_puts_no_guard_on_the_rows():
    torch.compiler.reset()
    compiled = torch.compile(freenorm.linear, fullgraph=True, dynamic=True, backend="aot_eager")
    weight = torch.randn(16, 8, dtype=torch.bfloat16)
    for m in (100, 20):
        x, residual = torch.randn(m, 8, dtype=torch.bfloat16), torch.randn(m, 16)
        with torch._dynamo.config.patch(error_on_recompile=m == 20):
            found = compiled(x, weight, residual=residual)
        assert_equal(found, freenorm.linear(x, weight, residual=residual))


@on_each_path
def test_an_exported_block_draws_its_seed_and_trains(path):
    block = make_block("mlp_norm", path.device)

    class Layer(torch.nn.Module):
        def forward(self, tensors):
            return block.unseeded(block.call | dict(zip(block.tensors, tensors, strict=True)))

    with path.forced(), torch.no_grad():
        program = torch.export.export(Layer(), ([block.call[it] for it in block.tensors],)).module()

    def exported(call):
        seed_generator(call["x"].device)
        return program([call[each] for each in block.tensors])

    block.check(path, function=exported)


def test_meta_tensors_give_the_shapes_and_dtypes():
    block = make_block("linear_norm", "cpu", n=16)
    found = freenorm.linear_norm(**map_tensors(lambda it: it.to("meta"), block.call))
    expected = block.run(block.call)
    assert [(it.shape, it.dtype) for it in found] == [(it.shape, it.dtype) for it in expected]


@on_the_operators
@pytest.mark.parametrize("name", ["layer_norm", "linear_norm"])
def test_any_layout_of_the_vectors_and_the_gradients(path, name):
    block = make_block(name, path.device, n=136)
    _, upstream = block.upstream()
    expected = block.step(path, upstream)
    for layout in (misaligned, lambda it: torch.stack([it, it], -1)[..., 0]):
        vectors = [each for each in block.tensors if "norm" in each or each == "branch_scale"]
        other = block.changed(**{each: layout(block.call[each]) for each in vectors})
        assert_near(other.step(path, [layout(each) for each in upstream]), expected)


@on_the_operators
@pytest.mark.parametrize("used", range(3))
def test_any_result_may_be_the_only_one_with_a_gradient(path, used):
    block = make_block("linear_norm", path.device, n=136)
    upstream, wanted = [list(block.upstream())[1][used]], ["x", "branch_scale", "residual"]
    wide = map_tensors(torch.Tensor.double, block.call)
    truths = results_and_gradients(lambda it: [block.written_out(it)[used]], wide, upstream, wanted)
    assert_near(block.step(path, upstream, wanted, lambda it: [block.run(it)[used]]), truths)


@on_the_operators
@pytest.mark.parametrize("name", SUBJECTS)
def test_a_nan_spoils_only_its_row_and_every_run_has_the_same_bits(path, name):
    block = make_block(name, path.device, n=136)
    _, upstream = block.upstream()
    assert_equal(block.step(path, upstream), block.step(path, upstream))
    block.call["x"][1, 7, 5] = torch.nan
    for each in block.step(path, upstream, ["x"]):
        assert set(map(tuple, each.isnan().any(-1).nonzero().tolist())) <= {(1, 7)}


@on_each_path
def test_a_nested_tensor_takes_what_all_samples_share(path):
    rows = torch.randn(7, 16, device=path.device, dtype=torch.bfloat16)
    x = torch.nested.nested_tensor_from_jagged(rows, torch.tensor([0, 2, 7], device=path.device))
    options = {"dropout": 0.5, "branch_scale": rows[0], "branch_norm": "rms", "return_fp32": True}
    results = []
    with path.forced():
        for each in (x, rows):
            seed_generator(rows.device)
            results.append(freenorm.layer_norm(each, **options))
        for name in ("branch_scale", "weight", "bias"):
            with pytest.raises(ValueError, match=f"^{name} has shape .* as x is nested"):
                freenorm.layer_norm(x, **{name: rows})
    assert_equal([each.values() for each in results[0]], list(results[1]))
