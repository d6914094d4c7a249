"""Attention's lengths, layouts and masks under torch.compile and vmap, and its operators."""

import pytest
import torch
from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
from torch._dynamo.backends.common import aot_autograd

from support.attention import (
    AFFINE,
    BLOCK,
    CPU,
    FUSED,
    LONG_KEYS,
    OPERATOR,
    assert_matches,
    deterministic,
    make_call,
    nested,
)
from support.calls import map_tensors, run, without
from support.gradients import OperatorCalls, assert_equal, forward, gradients
from support.operations import OPERATIONS

check_training = OPERATIONS["flash_norm_attention"].check_traced


def on_routes(*routes):
    return pytest.mark.parametrize("path", routes, indirect=True)


@pytest.fixture
def path(request):
    torch.compiler.reset()
    with request.param.forced():
        yield request.param


def compile_for(path, function=run):
    backend = "inductor" if path.device == "cuda" else "aot_eager"
    return torch.compile(function, fullgraph=True, dynamic=True, backend=backend)


@on_routes(OPERATOR, FUSED)
def test_one_training_graph_for_all_lengths_and_batches(path):
    compiled = compile_for(path)
    for index, lengths in enumerate([(70, 0, 1, 130), (9, 200, 3, 3, 0, 65, 1)]):
        call = make_call(path.device, lengths, keys=20 + index, affine=AFFINE, padding=(0, 3))
        with torch._dynamo.config.patch(error_on_recompile=index > 0):
            check_training(compiled, call)


@on_routes(OPERATOR)
@pytest.mark.parametrize("block", [{}, BLOCK], ids=["gdpa", "block"])
def test_a_compiled_step_runs_each_operator_once(path, block):
    operators = []

    def record(graph, _):
        targets = [str(node.target) for node in graph.graph.nodes]
        operators.append([name for name in targets if name.startswith("freenorm")])
        return make_boxed_func(graph.forward)

    backend = aot_autograd(fw_compiler=record, partition_fn=min_cut_rematerialization_partition)
    compiled = torch.compile(run, fullgraph=True, dynamic=True, backend=backend)
    check_training(compiled, make_call(path.device, dense=(3, 30), keys=20, block=block))
    assert operators == [["freenorm._attention.default"], ["freenorm._attention_backward.default"]]


@on_routes(CPU, OPERATOR, LONG_KEYS)
def test_every_variant_traces_at_once(path):
    compiled = compile_for(path)
    options = {"activation": "softmax", "window": (7, 9), "causal": True, "scale": 0.3}
    shapes = [((70, 0, 31), (213, 4, 0)), ((9, 99, 3, 3, 0, 65, 1), (5, 17, 0, 1, 2, 3, 11))]
    for index, (lengths, keys) in enumerate(shapes):
        call = make_call(path.device, lengths, keys=keys, heads=6, key_heads=2, size=64, **options)
        with torch._dynamo.config.patch(error_on_recompile=index > 0):
            check_training(compiled, call)


@on_routes(OPERATOR)
def test_a_shared_q_traces_for_all_batches(path):
    compiled = compile_for(path)
    for batch in (3, 5):
        call = make_call(path.device, dense=(batch, 30), shares_q=True, keys=20)
        with torch._dynamo.config.patch(error_on_recompile=batch == 5):
            check_training(compiled, call)


@on_routes(OPERATOR)
def test_a_compiled_backward_pass_follows_the_deterministic_mode(path):
    compiled, call = compile_for(path), make_call(path.device, dense=(2, 3), keys=4, block={})
    for is_on in (False, True):
        with deterministic(is_on):
            backward = forward(compiled, call, ["q"])
            with OperatorCalls() as calls:
                backward([call["q"]])
        assert calls.named["attention_backward"]["deterministic"] is is_on


@on_routes(OPERATOR, FUSED)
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


@on_routes(OPERATOR, FUSED)
def test_a_nested_q_traces(path):
    call = make_call(path.device, keys=20)
    q = nested(call["q"], call["cu_seqlens_q"])
    (output,) = compile_for(path)(without(call, "cu_seqlens_q") | {"q": q})
    assert output.shape == q.shape
    assert_equal(output.values(), run(call)[0])


@on_routes(OPERATOR, FUSED)
@pytest.mark.parametrize("pre_norm", ["layer", "rms", None])
@pytest.mark.parametrize(
    "options",
    [{"keys": 20}, {"keys": (9, 0, 30, 4), "activation": "softmax", "key_heads": 1}],
    ids=["gelu_tanh", "softmax"],
)
def test_the_operators_pass_opcheck(path, pre_norm, options):
    norms = {"pre_norm": pre_norm, "post_norm": pre_norm and "rms"}
    call = make_call(path.device, affine=AFFINE if pre_norm else (), **norms, **options)
    with OperatorCalls() as calls:
        gradients(run, call, [call["q"]], ["q", "v", "pre_norm_bias"])
    for name in ("attention", "attention_backward"):
        checks, arguments = ["test_schema", "test_faketensor"], calls.arguments[name]
        if name == "attention":
            checks.append("test_autograd_registration")
        else:
            arguments = map_tensors(torch.Tensor.detach, arguments)
        operator = getattr(torch.ops.freenorm, f"_{name}").default
        outcomes = torch.library.opcheck(operator, arguments, test_utils=checks)
        assert outcomes == dict.fromkeys(checks, "SUCCESS")


@on_routes(CPU, OPERATOR, FUSED)
def test_vmap(path):
    call = make_call(path.device, keys=20)
    stacked = torch.stack([call["q"], -call["q"]])
    (outputs,) = torch.vmap(lambda q: run(call | {"q": q}))(stacked)
    for output, q in zip(outputs, stacked, strict=True):
        assert_matches([output], call | {"q": q})
