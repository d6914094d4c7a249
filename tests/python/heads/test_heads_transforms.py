"""Heads under autocast, torch.compile, vmap, checkpointing and CUDA graphs, and what they save."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import freenorm
from support.calls import Tables, map_tensors, run, without
from support.gradients import (
    OperatorCalls,
    assert_equal,
    check_gradients,
    correlated_upstream,
    exact_gradients,
    forward,
    gradients,
    results_and_gradients,
)
from support.linear_calls import make_heads_call, make_tables

pytestmark = pytest.mark.usefixtures("through_the_operators")


@pytest.mark.parametrize("function", ["linear", "norm_linear", "linear_norm_linear"])
def test_autocast_gives_its_dtype_and_fp32_gradients(device, function, dtype):
    call = make_heads_call(device, function=function, biases=True, dtype=torch.float32)
    upstream = correlated_upstream(call)
    with torch.autocast(device, dtype):
        assert [each.dtype for each in run(call)[:3]] == [dtype] * 3
        grads = gradients(run, call, upstream)
    for grad, truth in zip(grads, exact_gradients(call, upstream), strict=True):
        assert grad.dtype == torch.float32
        assert (grad - truth).norm() < 2 * torch.finfo(dtype).eps * truth.norm()


def mixed(x, weight, gain, cos, sin, positions):
    norm, rope = freenorm.QKNorm("rms", gain, gain), freenorm.RoPE(cos, sin, positions)
    joined = None if isinstance(weight, list) else (2, 2)
    heads = freenorm.norm_linear(
        x, weight, norm="rms", head_dim=8, num_heads=joined, qk_norm=norm, rope=rope
    )
    q, k, v = heads
    return (q * k + v).transpose(1, 2)


@pytest.mark.parametrize("joined", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_torch_compile_traces_any_length_whole(device, joined):
    torch.compiler.reset()
    compiled = torch.compile(mixed, fullgraph=True, backend="aot_eager")
    for index, tokens in enumerate([(3, 21), (5, 37)]):
        call = make_heads_call(device, tokens, 16, 8, counts=(2, 2, 2), joined=joined)
        positions = torch.randint(50, tokens, device=device) if joined else None
        tables = make_tables(device, *[50] if joined else tokens, 8)

        for tensor in (call["x"], *([positions] if joined else tables)):
            torch._dynamo.mark_dynamic(tensor, [0, 1])

        def step(function, call=call, rest=(*tables, positions)):
            def of(c):
                return [function(c["x"], c["weight"], c["q_weight"], *rest)]

            return results_and_gradients(of, call, of(call), ["x", "weight", "q_weight"])

        with torch._dynamo.config.patch(error_on_recompile=index > 0):
            torch.testing.assert_close(step(compiled), step(mixed), rtol=0.02, atol=0.02)


def test_the_operators_pass_opcheck(device):
    call = make_heads_call(device, (2, 5), 16, 8, joined=True, biases=True)
    with OperatorCalls() as calls:
        gradients(run, call, correlated_upstream(call))
    for name in ("norm_linear_heads", "heads_backward"):
        arguments = map_tensors(torch.Tensor.detach, calls.arguments[name])
        operator = getattr(torch.ops.freenorm, f"_{name}").default
        torch.library.opcheck(operator, arguments, test_utils=("test_schema", "test_faketensor"))


def test_vmap_over_inputs_is_one_call(device):
    call = make_heads_call(device, (2, 5), 16, 8)
    batch = torch.stack([call["x"], -2 * call["x"], call["x"].flip(0)])
    with OperatorCalls() as calls:
        results = torch.vmap(lambda x: run(call | {"x": x}))(batch)
    assert calls.order.count("norm_linear_heads") == 1
    assert_equal(results, run(call | {"x": batch}))


def test_vmap_over_positions_and_over_gradients(device):
    call = make_heads_call(device, (2, 5), 16, 8)
    tables, batch = make_tables(device, 9, 4), torch.randint(9, (3, 5), device=device)

    def at(positions):
        return run(call | {"rope": Tables(freenorm.RoPE(*tables, positions))})

    assert_equal(torch.vmap(at)(batch), tuple(map(torch.stack, zip(*map(at, batch), strict=True))))
    x = call["x"].requires_grad_()
    q = run(call)[0]

    def backward(grad):
        return torch.autograd.grad(q, x, grad, retain_graph=True)[0]

    grads = torch.randn(3, *q.shape).to(q)
    expected = torch.stack([backward(each) for each in grads])
    torch.testing.assert_close(torch.vmap(backward)(grads), expected, rtol=0.02, atol=0.02)


def test_forward_mode_agrees_with_the_backward_pass():
    call = make_heads_call("cpu", (2, 5), 16, 8, dtype=torch.float64)
    upstream, direction = correlated_upstream(call), torch.randn_like(call["x"])
    _, tangents = torch.func.jvp(lambda x: run(call | {"x": x}), (call["x"],), (direction,))
    total = sum((a * b).sum() for a, b in zip(tangents, upstream, strict=True))
    torch.testing.assert_close(total, (gradients(run, call, upstream, ["x"])[0] * direction).sum())


@pytest.mark.parametrize("qk_norm", ["rms", None])
def test_checkpointing_repeats_the_gemm_only_for_a_norm(device, qk_norm):
    call = make_heads_call(device, qk_norm=qk_norm, joined=True)
    upstream = correlated_upstream(call)
    backward = forward(lambda c: checkpoint(run, c, use_reentrant=False), call)
    with OperatorCalls() as calls:
        grads = backward(upstream)
    assert_equal(grads, gradients(run, call, upstream))
    assert ("norm_linear_heads" in calls.order) == (qk_norm is not None)


@pytest.mark.parametrize(("qk_norm", "columns"), [("rms", 5 * 64 + 2 * 5), (None, 0)])
def test_only_a_norm_saves_its_heads(device, qk_norm, columns):
    call, saved = make_heads_call(device, qk_norm=qk_norm), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        forward(run, call)
    found = sum(each.nbytes for each in saved if each.shape[:2] == (3, 48))
    assert found == call["x"].nbytes + 3 * 48 * columns * 2


@pytest.mark.parametrize("joined", [False, True])
def test_the_backward_pass_has_one_pass_and_two_gemms_for_each_weight(device, joined):
    call = make_heads_call(device, joined=joined, biases=True)
    backward, upstream = forward(run, call), correlated_upstream(call)
    with OperatorCalls() as calls:
        backward(upstream)
    ours = sorted(name for name in calls.order if name in calls.arguments)
    weights = 1 if joined else 3
    assert ours == ["heads_backward", *["norm_linear"] * weights, *["product"] * weights]
    assert not {"cat", "sum", "clone", "copy"} & set(calls.order)


@pytest.mark.parametrize(("counts", "size"), [((16, 8, 8), 64), ((8, 4, 4), 72)], ids=str)
def test_the_gradients_of_plain_heads_are_joined_in_runs_of_64_if_they_fit(device, counts, size):
    settings = {"counts": counts, "qk_norm": None, "biases": True, "joined": True}
    call = without(make_heads_call(device, (3, 48), 32, 72, **settings), "rope")
    check_gradients(run, call)
    with OperatorCalls() as calls:
        gradients(run, call, correlated_upstream(call))
    assert calls.named["heads_backward"]["grad_query"].shape[-1] == size


@pytest.mark.parametrize("biases", [False, True])
def test_the_gradients_of_plain_heads_of_separate_weights_are_not_copied(device, biases):
    call = without(make_heads_call(device, qk_norm=None, biases=biases), "rope")
    ours = check_gradients(run, call)
    assert ours == {"norm_linear", "product", *["sum_backward"] * biases}


@pytest.mark.gpu
@pytest.mark.parametrize("length", [4, 512])
def test_a_cuda_graph_reads_new_positions(length):
    positions = torch.zeros(length, dtype=torch.int64, device="cuda")
    cos, sin = make_tables("cuda", 99, 64)
    call = make_heads_call(
        "cuda", (8, length), 256, 128, rope={"cos": cos, "sin": sin, "positions": positions}
    )
    run(call)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = run(call)
    positions.random_(99)
    graph.replay()
    assert_equal(results, run(call))
