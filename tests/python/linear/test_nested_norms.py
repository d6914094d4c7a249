"""The plain norms, as modules and as functions, on nested tensors of both layouts."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import freenorm
from freenorm import nn
from support.baselines import assert_accurate
from support.gradients import OperatorCalls
from support.modules import by_children, randomized

WIDTH, LENGTHS = 16, (3, 0, 5, 1)

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
either_kind = pytest.mark.parametrize("kind", [nn.LayerNorm, nn.RMSNorm])
either_layout = pytest.mark.parametrize("layout", [torch.jagged, torch.strided], ids=str)


@pytest.fixture(params=["pytorch", "operators"])
def route(request):
    if request.param == "operators":
        request.getfixturevalue("through_the_operators")


def leaf(*shape, **options):
    return torch.randn(sum(LENGTHS), *shape, requires_grad=True, **options)


def nest(rows, layout, lengths=LENGTHS):
    return torch.nested.as_nested_tensor(list(rows.split(lengths)), layout=layout)


def rows_of(nested):
    return torch.cat(nested.unbind())


def with_gradients(result, *leaves):
    return result, *torch.autograd.grad(result.sin().sum(), leaves)


def check(function, module, rows, layout):
    x, leaves = nest(rows, layout), (rows, *module.parameters())
    output = function(x)
    assert (output.is_nested, output.layout) == (True, layout)
    # Only tensors that are nested alike can be added.
    found = with_gradients(rows_of(output + x), *leaves)
    assert_close(found, with_gradients(by_children(module, rows) + rows, *leaves))


@either_kind
@either_layout
@pytest.mark.parametrize(
    ("shape", "row"), [(WIDTH, (WIDTH,)), (WIDTH, (2, WIDTH)), ((2, WIDTH), (2, WIDTH))], ids=str
)
def test_a_module_trains_like_pytorchs(route, kind, layout, shape, row):
    module = randomized(kind(shape))
    check(module, module, leaf(*row), layout)


@either_kind
@either_layout
def test_the_kernels_take_all_sequences_in_one_call(through_the_operators, device, kind, layout):
    options = {"device": device, "dtype": torch.bfloat16}
    module, rows = randomized(kind(WIDTH, **options)), leaf(WIDTH, **options)
    with OperatorCalls() as calls:
        found = with_gradients(rows_of(module(nest(rows, layout))), rows)
    assert calls.arguments["norm"][0].shape == rows.shape
    baseline = with_gradients(by_children(module, rows), rows)
    wide = rows.double()
    assert_accurate(found, with_gradients(by_children(module.double(), wide), wide), baseline)


@either_layout
@pytest.mark.parametrize("function", [freenorm.layer_norm, freenorm.rms_norm])
def test_a_function_adds_a_residual_and_returns_the_sum(route, function, layout):
    rows, weight = leaf(WIDTH), torch.randn(WIDTH, requires_grad=True)

    def product(x):
        output, total = function(x, weight, residual=x * x, return_sum=True)
        return output * total

    x = nest(rows, layout)
    expected = with_gradients(product(rows), rows, weight)
    assert_close(with_gradients(rows_of(product(x)), rows, weight), expected)
    assert freenorm.explain(function, x) == freenorm.explain(function, rows)


@either_layout
def test_transposed_inputs_and_gradients(route, layout):
    rows = leaf(2, WIDTH)
    output = freenorm.layer_norm(nest(rows, layout).transpose(1, 2)).transpose(1, 2)
    expected = with_gradients(F.layer_norm(rows, [WIDTH]), rows)
    assert_close(with_gradients(rows_of(output.contiguous()), rows), expected)


def test_a_jagged_tensor_keeps_its_holes():
    dense = torch.randn(2, 6, WIDTH)
    starts, lengths = torch.tensor([1, 0]), torch.tensor([2, 5])
    x = torch.nested.narrow(dense, 1, starts, lengths, layout=torch.jagged)
    expected = F.layer_norm(torch.cat([dense[0, 1:3], dense[1, :5]]), [WIDTH])
    assert_close(rows_of(nn.LayerNorm(WIDTH)(x)), expected)


@pytest.mark.parametrize(
    ("kind", "layout"),
    [(nn.LayerNorm, torch.jagged), (nn.RMSNorm, torch.jagged), (nn.RMSNorm, torch.strided)],
)
def test_a_compiled_module_trains_like_pytorchs(through_the_operators, kind, layout):
    torch.compiler.reset()
    module = randomized(kind(WIDTH))
    # torch.compile leaves strided nested tensors to eager mode.
    compiled = torch.compile(module, backend="aot_eager", fullgraph=layout == torch.jagged)
    check(compiled, module, leaf(WIDTH), layout)


def test_a_compiled_block_serves_any_lengths(through_the_operators, device):
    def block(x):
        output, total = norm(2 * x, x, return_sum=True)
        return output + total

    torch.compiler.reset()
    options = {"device": device, "dtype": torch.bfloat16}
    norm = randomized(nn.LayerNorm((2, WIDTH), **options))
    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(block, backend=backend, fullgraph=True, dynamic=True)
    for offsets in ([0, 3, 3, 8, 9], [0, 7, 8, 11, 11, 12, 19]):
        rows = torch.randint(-8, 8, (offsets[-1], 2, WIDTH), **options).requires_grad_()
        x = torch.nested.nested_tensor_from_jagged(rows, torch.tensor(offsets, device=device))
        with torch._dynamo.config.patch(error_on_recompile=offsets[-1] == 19):
            found = with_gradients(compiled(x).values(), rows, norm.weight)
        assert_close(found, with_gradients(block(rows), rows, norm.weight), rtol=0.02, atol=0.05)


@either_layout
def test_invalid_nesting_names_the_argument(layout):
    rows = leaf(WIDTH)
    x = nest(rows, layout)
    with pytest.raises(ValueError, match=r"^x is ragged"):
        freenorm.rms_norm(x.transpose(1, 2))
    with pytest.raises(ValueError, match=r"^x is ragged"):
        nn.RMSNorm((3, WIDTH))(x)
    with pytest.raises(ValueError, match=r"^x's width is 16"):
        nn.RMSNorm(8, elementwise_affine=False)(x)
    for residual in (rows, nest(rows, layout, LENGTHS[::-1])):
        with pytest.raises(ValueError, match=r"^residual is not nested like x"):
            freenorm.rms_norm(x, residual=residual)
    with pytest.raises(TypeError, match=r"^residual is nested"):
        freenorm.rms_norm(rows, residual=x)
