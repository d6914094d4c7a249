"""torch.compile, torch.export, vmap and fake tensors."""

import pytest
import torch

from attention_support import (
    AFFINE,
    CPU,
    FUSED,
    TENSORS,
    AttentionPath,
    assert_matches,
    make_call,
    nested,
    pretend_hopper,
    run,
    unfused,
    upstream_for,
    without,
)
from gradient_support import OperatorCalls, assert_equal, assert_gradients_accurate, gradients


def on_routes(*routes):
    return pytest.mark.parametrize("path", routes, indirect=True)


@pytest.fixture
def path(request, monkeypatch):
    torch.compiler.reset()
    if request.param == "operator":
        pretend_hopper(monkeypatch)
    path = AttentionPath("cpu") if request.param == "operator" else request.param
    with path.forced():
        yield path


def compile_for(path, function=run):
    backend = "inductor" if path.device == "cuda" else "aot_eager"
    return torch.compile(function, fullgraph=True, dynamic=True, backend=backend)


def check_training(compiled, call):
    def checked(leaves):
        results = compiled(leaves)
        assert_matches([results[0].detach()], call)
        return results

    upstream = [upstream_for(call)]
    grads = gradients(checked, call, upstream, TENSORS)
    assert_gradients_accurate(grads, call, upstream, TENSORS, unfused)


@on_routes("operator", FUSED)
def test_one_training_graph_for_all_lengths_and_batches(path):
    compiled = compile_for(path)
    for index, lengths in enumerate([(70, 0, 1, 130), (9, 200, 3, 3, 0, 65, 1)]):
        call = make_call(path.device, lengths, keys=20 + index, affine=AFFINE, padding=(0, 3))
        with torch._dynamo.config.patch(error_on_recompile=index > 0):
            check_training(compiled, call)


@on_routes(CPU)
def test_pytorchs_operators_trace_with_every_variant_at_once(path):
    compiled = compile_for(path)
    options = {"activation": "softmax", "window": (7, 9), "causal": True, "scale": 0.3}
    shapes = [((70, 0, 31), (13, 4, 0)), ((9, 99, 3, 3, 0, 65, 1), (5, 17, 0, 1, 2, 3, 11))]
    for index, (lengths, keys) in enumerate(shapes):
        call = make_call("cpu", lengths, keys=keys, heads=6, key_heads=2, size=8, **options)
        with torch._dynamo.config.patch(error_on_recompile=index > 0):
            check_training(compiled, call)


@on_routes("operator", FUSED)
def test_a_permuted_q_of_any_length_under_autocast(path):
    compiled = compile_for(path)
    for length in (130, 257, 1, 0):
        call = make_call(path.device, dense=(3, length), keys=20, block={})
        q = call["q"].transpose(1, 2).contiguous().transpose(1, 2)
        with (
            torch.autocast(path.device, torch.bfloat16),
            torch._dynamo.config.patch(error_on_recompile=length == 257),
        ):
            (output,) = compiled(call | {"q": q, "k": call["k"].float()})
        assert_equal(output, run(call)[0])
        assert output.is_contiguous()


@on_routes("operator", FUSED)
def test_a_nested_q_traces(path):
    call = make_call(path.device, keys=20)
    q = nested(call["q"], call["cu_seqlens_q"])
    (output,) = compile_for(path)(without(call, "cu_seqlens_q") | {"q": q})
    assert output.shape == q.shape
    assert_equal(output.values(), run(call)[0])


@on_routes(CPU, "operator")
def test_a_program_exported_without_gradients_runs_and_trains(path):
    call = make_call(path.device, keys=20, affine=AFFINE)
    names = (*TENSORS, "cu_seqlens_q")

    class Layer(torch.nn.Module):
        def forward(self, tensors):
            return run(call | dict(zip(names, tensors, strict=True)))

    with torch.no_grad():
        program = torch.export.export(Layer(), ([call[name] for name in names],)).module()
    check_training(lambda call: program([call[name] for name in names]), call)


@on_routes("operator", FUSED)
def test_the_operator_passes_opcheck(path):
    call = make_call(path.device, keys=20, affine=AFFINE)
    with OperatorCalls() as calls:
        run(call | {"q": call["q"].requires_grad_()})
    checks = ["test_schema", "test_autograd_registration", "test_faketensor"]
    operator = torch.ops.freenorm._attention.default
    outcomes = torch.library.opcheck(operator, calls.arguments["attention"], test_utils=checks)
    assert outcomes == dict.fromkeys(checks, "SUCCESS")


@on_routes(CPU, "operator", FUSED)
def test_vmap(path):
    call = make_call(path.device, keys=20)
    stacked = torch.stack([call["q"], -call["q"]])
    (outputs,) = torch.vmap(lambda q: run(call | {"q": q}))(stacked)
    for output, q in zip(outputs, stacked, strict=True):
        assert_matches([output], call | {"q": q})


def test_meta_tensors_give_shapes():
    (output,) = run(make_call("meta", (3, 4), keys=(5, 6), affine=AFFINE, causal=True))
    assert (output.shape, output.dtype) == ((7, 2, 128), torch.bfloat16)
