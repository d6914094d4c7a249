"""cuBLASLt drops the last terms of some products whose depth it splits. Our products keep them.

The inputs are zero but for those terms. See src/host/runtime/split_k.h.
"""

import itertools

import pytest
import torch

from freenorm._autograd.products import weight_gradient
from freenorm._ops import operators
from support.baselines import assert_accurate, exact, unfused
from support.calls import VECTORS, make_call, make_pre_norm_call, map_tensors, run
from support.gradients import OperatorCalls, assert_equal, forward
from support.paths import Path, poison_free_memory

# Many numbers of parts divide each of these numbers of blocks.
BLOCKS = [6, 12, 16, 24, 35, 44, 60, 63, 96, 130, 132, 240, 528, 1680, 4096]
DEPTHS = [64 * blocks + tail for blocks in BLOCKS for tail in (1, 2, 8)]
OUTPUTS = [(64, 1024), (64, 64), (100, 64), (496, 64), (256, 256), (8, 520), (768, 768)]


def only_the_tail(rows, depth, dtype):
    """With aligned rows, as the kernels that have the fault need."""
    matrix = torch.zeros(rows, depth + -depth % 8, dtype=dtype, device="cuda")[:, :depth]
    matrix[:, depth - depth % 64 :] = 1
    return matrix


@pytest.mark.gpu
@pytest.mark.parametrize("is_wide", [False, True], ids=["narrow", "fp32"])
@pytest.mark.parametrize("layout", ["rows_rows", "rows_columns", "columns_rows", "columns_columns"])
def test_a_sweep_of_shapes(dtype, is_wide, layout):
    def laid_out(matrix, way):
        return matrix if way == "rows" else matrix.T.contiguous().T

    wrong = []
    for (m, n), depth in itertools.product(OUTPUTS, DEPTHS):
        left, right = map(
            laid_out, [only_the_tail(rows, depth, dtype) for rows in (m, n)], layout.split("_")
        )
        result = operators.product(left, right.T, torch.float32 if is_wide else dtype)
        if not (result == depth % 64).all():
            wrong.append((m, depth, n))
    assert not wrong


@pytest.mark.gpu
@pytest.mark.parametrize("depth", DEPTHS[:39:2])
def test_another_split_counts_no_term_twice(dtype, depth):
    left, right = torch.randint(-2, 3, (2, depth, 128), device="cuda").to(dtype)
    poison_free_memory()
    result = operators.product(left.T, right[:, :64], torch.float32)
    assert_equal(result.double(), left.double().T @ right[:, :64].double())


@pytest.mark.gpu
@pytest.mark.parametrize("make", [make_call, make_pre_norm_call])
@pytest.mark.parametrize("options", [(), ("bias", "transposed")], ids=["plain", "bias"])
@pytest.mark.parametrize(("m", "k"), [(100, 15368), (496, 33800), (64, 8456)])
def test_the_unfused_gemm(make, options, m, k):
    call = make("cuda", m, k, 64, norm="rms", options=options)
    for _ in ("random", "only the tail"):
        (result,), (truth,) = Path("unfused").run(call), exact(call)
        # PyTorch is no baseline here.
        assert (result - truth).norm() <= 2**-8 * truth.norm()
        call["x"][:, :-8] = 0


@pytest.mark.usefixtures("through_the_operators")
@pytest.mark.parametrize("options", [(), (*VECTORS, "transposed")], ids=["plain", "affine"])
def test_the_last_row_reaches_the_weights_gradient(device, operation, options):
    rows, width = (3841, 1024) if device == "cuda" else (321, 72)
    call = operation.make(device, rows, width, 64, norm="layer", options=options)
    last = call | {"x": call["x"][-1:]}
    upstream = [torch.randn_like(each) for each in unfused(last)]
    padded = [torch.nn.functional.pad(each, (0, 0, rows - 1, 0)) for each in upstream]
    backward = forward(run, call)
    with OperatorCalls() as calls:
        grads = backward(padded)[1:]
    assert not {"mm", "addmm", "bmm"} & set(calls.order)
    truths = forward(unfused, map_tensors(torch.Tensor.double, last))
    for grad, truth in zip(grads, truths(upstream)[1:], strict=True):
        assert (grad - truth).norm() <= 2**-6 * truth.norm()


@pytest.mark.gpu
def test_a_weights_gradient_is_summed_in_fp32_under_any_settings(monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", True)
    left, right = torch.rand(2, 1 << 16, 64, device="cuda").half() / 4
    truth = left.double().T @ right.double()
    for is_differentiable in (False, True):
        with torch.set_grad_enabled(is_differentiable):
            found = weight_gradient(left, right, right.dtype, is_transposed=False)
        assert_accurate([found], [truth], [truth.half()])


@pytest.mark.parametrize(
    "shape", [(0, 5, 7), (5, 0, 7), (5, 7, 0), (1, 0, 3), (1, 1, 1), (3, 9, 5)]
)
def test_empty_and_odd_products_and_their_gradients(device, shape):
    m, k, n = shape
    left, right, upstream = (
        torch.randint(-3, 4, size, device=device).bfloat16() for size in [(m, k), (k, n), (m, n)]
    )

    def product(left, right):
        return weight_gradient(left.T, right, right.dtype, is_transposed=False)

    with torch.no_grad():
        assert_equal(product(left, right), left @ right)
    found, expected = (
        (result, *torch.autograd.grad(result, [left, right], upstream))
        for multiply in (product, torch.mm)
        for result in [multiply(left.requires_grad_(), right.requires_grad_())]
    )
    assert_equal(found, expected)
