"""What a block's options save, copy, launch and recompute."""

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import freenorm
from support.blocks import FEATURES, OPERATORS, make_block
from support.calls import map_tensors
from support.gradients import OperatorCalls, forward
from support.paths import FUSED, PLANNED, Path, kernels_run

pytestmark = pytest.mark.usefixtures("through_the_operators")

ROWS, K, N = (3, 40), 24, 32
M = 120


def with_16_bit_factors(block):
    """The stream and the vectors stay in fp32, so that no operand of a GEMM needs a cast."""
    is_stream = block.name in ("norm_mlp", "sandwich_mlp")
    factors = [name for name in block.tensors if "weight" in name and "norm" not in name]
    names = factors if is_stream else [*factors, "x"]
    return block.changed(**{name: block.call[name].to(block.dtype) for name in names})


def make(name, features, device="cpu", **settings):
    settings = {"rows": ROWS, "k": K, "n": N, "is_autocast": True} | settings
    return with_16_bit_factors(make_block(name, device, ["residual", *features], **settings))


ROW, STATISTIC = 2 * N, 4


@pytest.mark.parametrize(
    ("name", "features", "frozen", "row_bytes"),
    [
        ("linear", [], "", 0),
        ("linear", ["drop_path"], "branch_scale", 0),
        ("linear", ["gate"], "", ROW),
        ("linear_norm", ["return_sum"], "", ROW + STATISTIC),
        ("linear_norm", ["sample_affine"], "", ROW + STATISTIC),
        ("linear_norm", ["layer_scale"], "", 2 * ROW + STATISTIC),
        ("linear_norm", ["layer_scale"], "branch_scale", ROW + STATISTIC),
        ("linear_norm", ["layer_scale", "branch_norm"], "", 2 * ROW + 2 * STATISTIC),
        ("linear_norm", ["return_fp32"], "", 2 * ROW + 2 * STATISTIC),
        ("linear_norm_linear", [], "", 2 * ROW + STATISTIC),
        ("linear_norm_linear", [], "weight2", ROW + STATISTIC),
        ("layer_norm", ["layer_scale"], "", ROW + STATISTIC),
        ("norm_linear", ["sample_affine"], "", ROW + 2 * STATISTIC),
        ("sandwich_mlp", ["layer_scale"], "", 4 * K + ROW + STATISTIC),
    ],
)
def test_what_each_option_saves_under_autocast(name, features, frozen, row_bytes):
    block, saved = make(name, features), {}

    def pack(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        forward(block.run, block.call, [each for each in block.tensors if each != frozen])
    for each in block.tensors:
        saved.pop(block.call[each].untyped_storage().data_ptr(), None)
    assert sum(saved.values()) == M * row_bytes


STEPS = [
    ("linear", []),
    ("linear", ["dropout", "gate"]),
    ("mlp", ["layer_scale"]),
    ("linear_norm", ["return_sum"]),
    ("linear_norm", ["dropout", "return_fp32"]),
    ("linear_norm", ["gate", "sample_affine", "branch_norm", "return_sum"]),
    ("linear_norm_linear", ["return_sum"]),
    ("mlp_norm", ["dropout", "return_sum"]),
    ("norm_mlp", ["gate", "sample_affine"]),
    ("sandwich_mlp", ["sample_affine"]),
    ("layer_norm", ["dropout", "layer_scale", "return_sum", "return_fp32"]),
]
MOVES_NO_DATA = {
    "detach",
    "view",
    "unsafe_view",
    "permute",
    "t",
    "transpose",
    "alias",
    "promote_types",
}


def trained(block):
    """The second layer of `linear_norm_linear` has no sum, and PyTorch sums its bias's gradient."""
    return [each for each in block.tensors if each != "bias2"]


@pytest.mark.parametrize(("name", "features"), STEPS, ids=str)
def test_a_step_with_an_fp32_stream_has_only_our_operators(name, features):
    block = make(name, features)
    _, upstream = block.upstream()
    with OperatorCalls() as calls:
        forward(block.run, block.call, trained(block))(upstream)
    assert set(calls.order) - set(calls.arguments) - MOVES_NO_DATA <= {"randint"}
    passes = [each for each in calls.order if each in ("norm_backward", "sum_backward")]
    assert len(passes) == (2 if name in ("norm_mlp", "sandwich_mlp") else 1)


@pytest.mark.hopper
@pytest.mark.parametrize(("name", "features"), STEPS, ids=str)
def test_such_a_step_launches_no_cast_add_or_sum_of_pytorchs(name, features):
    block = make(name, features, "cuda", rows=(16, 512), k=256, n=256)
    _, upstream = block.upstream()
    with Path("fused").forced():
        kernels = kernels_run(lambda: forward(block.run, block.call, trained(block))(upstream))
    pytorchs = [each for each in kernels if "at::native" in each or "Memcpy" in each]
    assert all("distribution" in each for each in pytorchs)  # That kernel draws the seed.
    assert len(pytorchs) == ("dropout" in features)


@pytest.mark.parametrize("path", [FUSED])
@pytest.mark.parametrize(
    ("name", "features"), [it for it in STEPS if it[0] in ("linear", "linear_norm")], ids=str
)
def test_the_forward_pass_is_one_gemm_that_reads_adalns_chunks_in_place(path, name, features):
    block = make(name, features, "cuda", rows=(16, 512), k=256, n=256)
    with path.forced():
        assert block.explain().fused
        kernels = kernels_run(lambda: block.run(block.call))
    before = ["distribution", "dropout_bits_kernel"] if "dropout" in features else []
    for kernel, expected in zip(kernels, [*before, "gemm_kernel"], strict=True):
        assert expected in kernel


@pytest.mark.parametrize("path", [OPERATORS, PLANNED])
@pytest.mark.parametrize("name", ["linear", "mlp"])
def test_a_streams_gradient_passes_through_without_a_copy(path, name):
    block = make(name, ["dropout", "layer_scale"], path.device)
    _, upstream = block.upstream()
    assert block.step(path, upstream, ["x", "residual"])[-1].data_ptr() == upstream[0].data_ptr()


@pytest.mark.parametrize(
    ("rows", "features", "is_autocast", "operator"),
    [
        ((2, 32), [], True, "norm_linear"),
        ((5, 13), [], True, "linear_norm"),
        ((5, 13), [], False, "norm_linear"),
        ((2, 2), ["dropout"], False, "linear_norm"),
    ],
)
def test_which_operator_adds_a_residual_with_no_norm(rows, features, is_autocast, operator):
    block = make("linear", features, rows=rows, is_autocast=is_autocast)
    with OperatorCalls() as calls:
        block.run(block.call)
    assert list(calls.arguments) == [operator]


@pytest.mark.parametrize("name", [name for name in FEATURES if "joined" in FEATURES[name]])
@pytest.mark.parametrize("is_autocast", [False, True])
def test_a_joined_weights_gradient_is_made_without_zeros(name, is_autocast):
    block = make_block(name, "cpu", ["joined"], rows=ROWS, k=K, n=N, is_autocast=is_autocast)
    _, upstream = block.upstream()
    backward = forward(block.run, block.call, ["up_weight"])
    with OperatorCalls() as calls:
        backward(upstream)
    assert calls.order.count("cat") == 1
    assert not [each for each in calls.order if "zero" in each or each in ("add", "slice_backward")]


@pytest.mark.parametrize("name", FEATURES)
def test_the_flops_are_those_of_the_products(name):
    block = make_block(name, "cpu", rows=ROWS, k=K, n=N)
    _, upstream = block.upstream()
    with FlopCounterMode(display=False) as counter:
        forward(block.run, block.call, block.tensors)(upstream)
    weights = [block.call[it] for it in block.tensors if "weight" in it and "norm" not in it]
    assert counter.get_total_flops() == 3 * 2 * M * sum(each.numel() for each in weights)


@pytest.mark.parametrize("features", [[], ["dropout"]], ids=str)
@pytest.mark.parametrize("name", ["mlp", "norm_mlp"])
def test_checkpointing_does_not_repeat_the_down_projection(name, features):
    block = make(name, features)
    call = map_tensors(torch.Tensor.requires_grad_, block.call)
    (output,) = checkpoint(lambda x: block.run(call | {"x": x}), call["x"], use_reentrant=False)
    with OperatorCalls() as calls:
        output.sum().backward()
    assert "sum_backward" in calls.order
    assert "linear_norm" not in calls.order


def test_several_weights_are_one_call_of_linear():
    x, weights = torch.randn(5, 8), [torch.randn(width, 8) for width in (8, 16, 4)]
    biases = [None, torch.randn(16), None]
    with OperatorCalls() as calls:
        results = freenorm.linear(x, weights, biases, activation="relu")
    assert calls.order.count("norm_linear") == 1
    pairs = zip(weights, biases, strict=True)
    expected = tuple(torch.nn.functional.linear(x, *pair).relu() for pair in pairs)
    torch.testing.assert_close(results, expected)
    assert isinstance(freenorm.linear(x, weights[:1]), tuple)


@pytest.mark.gpu
def test_explain_lists_a_norm_that_cannot_be_folded():
    plan = make_block("norm_mlp", "cuda").explain()
    assert not plan.fused
    assert plan.kernel.startswith("the streaming norm; then ")
    assert "an affine for each sample" in plan.reason


@pytest.mark.parametrize("backend", [None, "aot_eager"])
@pytest.mark.parametrize("name", ["linear", "mlp_norm", "norm_linear"])
def test_an_fp32_weights_gradient_is_never_rounded(name, backend):
    block = make_block(name, "cpu", ["residual"], rows=ROWS, k=K, n=N, is_autocast=True)
    _, upstream = block.upstream()
    torch.compiler.reset()
    run = block.unseeded if backend is None else torch.compile(block.unseeded, backend=backend)
    weights = [each for each in block.tensors if block.call[each].dim() == 2]
    for grad in forward(run, block.call, weights)(upstream):
        assert (grad != grad.to(block.dtype)).float().mean() > 0.9


@pytest.mark.parametrize("retains", [False, True])
def test_the_hidden_tensor_is_freed_before_its_gradient_is_made(retains):
    block, saved, is_alive = make("mlp", []), [], []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if "activation_backward" in operator.__name__:
                is_alive.extend(not each.expired() for each in saved)
            result = operator(*args, **kwargs or {})
            if operator is torch.ops.freenorm._norm_linear.default and not saved:
                saved.append(StorageWeakRef(result[0][0].untyped_storage()))
            return result

    weight = block.call["down_weight"].requires_grad_()
    with Watch():
        (output,) = block.run(block.call | {"x": block.call["x"].requires_grad_()})
        output.sum().backward(retain_graph=retains)
    assert weight.grad is not None
    assert is_alive == [retains]
