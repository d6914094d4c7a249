"""Each option and dtype of the functions of rows, on each of their paths."""

import pytest
import torch

from support.baselines import unfused
from support.calls import EVERYTHING, VECTORS, every_tensor, explain, map_tensors, run
from support.cases import HALF_DTYPES, NORMS, each_case, each_of, grid, on
from support.gradients import assert_equal, tensors_of
from support.operations import FUNCTIONS, MLPS, OPERATIONS, OPTIONS, WITH_NORMS, WITHOUT_NORMS
from support.paths import CPU, PLANNED, UNFUSED

BACKWARD = "linear_norm_backward"
NORM_SHAPE = {"m": 50, "n": 520}
RAGGED = {"m": 200, "k": 136, "n": 392, "p": 72}
# These operations meet every norm and dtype, in these shapes. The others reuse their kernels.
SHAPES = {
    "norm": NORM_SHAPE,
    "linear_norm": RAGGED,
    "norm_linear": {"m": 61, "k": 200, "n": 392},
    "linear_norm_linear": RAGGED,
    BACKWARD: RAGGED,
}
OTHERS = [name for name in FUNCTIONS if name not in SHAPES]
SMALL = {"m": 61, "k": 64, "n": 136, "activation": "silu"}


def square(name, paths=None, **settings):
    return on(name, paths, m=61 if name == "norm_linear" else 128, k=256, n=256, **settings)


def alone_and_together(name):
    options = OPERATIONS[name].options
    return [(), *[(each,) for each in options], options]


@each_of(
    *[
        grid(on(name, **shape), norm=NORMS, dtype=HALF_DTYPES, options=alone_and_together(name))
        for name, shape in SHAPES.items()
    ],
    *[
        grid(
            on(name, **SMALL),
            norm=["layer"],
            dtype=[torch.bfloat16],
            options=alone_and_together(name),
        )
        for name in OTHERS
    ],
)
def test_each_option_matches_fp64(case, norm, dtype, options):
    case.check_with_equivalents(case.make(norm=norm, dtype=dtype, options=options))


@each_of(
    grid(
        on("norm", **NORM_SHAPE, options=OPTIONS),
        norm=["layer"],
        name=["norm_weight", "norm_bias", "residual"],
    ),
    grid(square("linear_norm", options=EVERYTHING), norm=NORMS, name=[*VECTORS, "residual"]),
    grid(square("norm_linear", options=VECTORS), norm=NORMS, name=VECTORS),
    grid(square("linear", options=EVERYTHING), norm=[None], name=["bias"]),
    grid(
        on("linear_norm_linear", **RAGGED, options=OPTIONS, eps=0.5),
        norm=["layer"],
        name=[*VECTORS, "residual"],
    ),
    grid(
        square(BACKWARD, options=OPERATIONS[BACKWARD].options),
        norm=NORMS,
        name=["norm_weight", "grad_sum"],
    ),
)
def test_a_parameter_or_the_residual_stream_may_be_fp32(case, norm, dtype, name):
    case.check(case.make(norm=norm, dtype=dtype, fp32=[name]))


@each_of(
    grid(square("linear_norm") + square("norm_linear"), norm=NORMS, eps=[0, 1e-12, 0.5]),
    grid(on([it for it in OTHERS if it in WITH_NORMS], **SMALL), norm=["rms"], eps=[0.5]),
)
def test_eps_is_used(case, norm, eps):
    case.check(case.make(norm=norm, eps=eps))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("name", "m"), [("linear_norm", 128), ("norm_linear", 61)])
def test_wide_dtypes_run_as_pytorch_operators(device, name, m, norm, dtype):
    settings = {"norm": norm, "dtype": dtype, "options": OPTIONS, "activation": "gelu"}
    call = OPERATIONS[name].make(device, m, 256, 256, **settings)
    assert explain(call).kernel == "PyTorch operators"
    for each in (call, *(equivalent(call) for equivalent in OPERATIONS[name].equivalents)):
        torch.testing.assert_close(run(each), unfused(call))


@each_of(
    grid(square("linear_norm") + square("norm_linear"), norm=NORMS),
    grid(on(OTHERS, **SMALL), norm=["layer"]),
)
def test_inputs_are_not_modified(case, norm):
    call = case.make(norm=norm, options=EVERYTHING)
    before = map_tensors(torch.clone, every_tensor(call))
    case.path.run(call)
    assert_equal(every_tensor(call), before)


@pytest.mark.usefixtures("through_the_operators")
@each_case(
    on("linear_norm_linear", [CPU, PLANNED], **RAGGED, options=OPTIONS, activation="gelu"),
    on(
        sorted({*MLPS, *WITHOUT_NORMS}),
        [CPU, PLANNED, UNFUSED],
        options=EVERYTHING,
        activation="silu",
        gated=True,
    ),
)
def test_a_call_is_one_node_in_the_graph(case):
    call = map_tensors(torch.Tensor.requires_grad_, case.make(norm="layer"))
    with case.path.forced():
        output, *others = run(call)  # In PyTorch 2.11, the node dies with its output.
    assert all(other.grad_fn is output.grad_fn for other in others)
    parents = [node.name() for node, _ in output.grad_fn.next_functions if node]
    assert parents == ["torch::autograd::AccumulateGrad"] * len(tensors_of(call))
