"""A checkpointed stack of our layers takes no more arithmetic or memory than PyTorch's."""

import re
import weakref
from functools import partial

import pytest
import torch
from torch._decomp import get_decompositions
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._inductor.utils import run_and_get_code
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import freenorm
from support.baselines import unfused
from support.calls import VECTORS, map_tensors, run, without
from support.gradients import assert_equal, correlated_upstream, gradients, tensors_of
from support.operations import OPERATIONS

pytest_plugins = ["support.compile_fixtures"]
pytestmark = pytest.mark.usefixtures("through_the_operators", "fresh_dynamo")

DEPTH, ROWS, WIDTH = 3, 256, 16
# Each layer's output has the shape of its input.
LAYERS = {
    "norm": {},
    "linear_norm": {},
    "norm_linear": {},
    "linear": {},
    "linear_norm_linear": {"n": 4 * WIDTH, "p": WIDTH},
    "norm_mlp": {"n": 4 * WIDTH, "gated": True, "activation": "silu"},
    "mlp_norm": {"n": 4 * WIDTH, "p": WIDTH, "activation": "silu"},
    "sandwich_mlp": {"n": 4 * WIDTH, "gated": True, "activation": "gelu_tanh"},
}
ENDING_IN_A_LINEAR = ["norm_linear", "linear_norm_linear", "norm_mlp", "linear"]


class LiveBytes(TorchDispatchMode):
    """Finds the peak of the memory that operators return."""

    def __init__(self):
        super().__init__()
        self._sizes, self.peak = {}, 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        results = operator(*args, **kwargs or {})
        known = {*self._sizes, *map(id, storages((args, kwargs)))}
        for storage in storages(results):
            if id(storage) not in known:
                self._sizes[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self._sizes.pop, id(storage), None)
        self.peak = max(self.peak, sum(self._sizes.values()))
        return results


def storages(values):
    return [each.untyped_storage() for each in tree_leaves(values) if torch.is_tensor(each)]


def make_layers(name, depth=DEPTH):
    settings = {"n": WIDTH, "norm": "layer", "options": VECTORS, "dtype": torch.float32}
    make = partial(OPERATIONS[name].make, "cpu", ROWS, WIDTH, **settings | LAYERS[name])
    return [map_tensors(torch.Tensor.requires_grad_, make()) for _ in range(depth)]


def stack(function, layers, **options):
    def layer(call, x):
        return function(call | {"x": x})[0]

    x = layers[0]["x"]
    for call in layers:
        x = checkpoint(partial(layer, call), x, use_reentrant=False, **options)
    return x


def backward_costs(output, layers):
    """The FLOPs, the peak in bytes, and the input's gradient."""
    upstream = torch.linspace(-1, 2, output.numel()).view_as(output)
    for leaf in filter(torch.is_tensor, tree_leaves(layers)):
        leaf.grad = None
    with FlopCounterMode(display=False) as counter, LiveBytes() as memory:
        output.backward(upstream)
    return counter.get_total_flops(), memory.peak, layers[0]["x"].grad


def assert_no_dearer(ours, theirs, layers):
    flops, peak, grad = backward_costs(ours, layers)
    their_flops, their_peak, their_grad = backward_costs(theirs, layers)
    assert flops <= their_flops
    assert 0 < peak <= their_peak
    torch.testing.assert_close(grad, their_grad, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("name", [*ENDING_IN_A_LINEAR, "mlp_norm", "sandwich_mlp"])
def test_eager_recomputation_stops_where_pytorchs_does(name):
    layers = make_layers(name)
    assert_no_dearer(stack(run, layers), stack(unfused, layers), layers)


@pytest.mark.parametrize("name", ENDING_IN_A_LINEAR)
@pytest.mark.parametrize("is_autocast", [False, True])
def test_a_postponed_gemm_changes_no_result_or_derivative(device, name, is_autocast):
    dtype = torch.float32 if is_autocast else torch.bfloat16
    n = (16, 24) if name == "norm_linear" else 24
    options = (*VECTORS, "residual", "return_sum")
    call = OPERATIONS[name].make(device, 8, 16, n, norm="layer", dtype=dtype, options=options)
    upstream = correlated_upstream(call)

    def step():
        found = []

        def with_a_penalty(leaves):
            with torch.autocast(device, torch.bfloat16, enabled=is_autocast):
                results = [result.mul_(2) for result in run(leaves)]
            (grad,) = torch.autograd.grad(results[0].sum(), leaves["x"], create_graph=True)
            found.extend([*results, grad])
            return [result + grad.square().sum().to(result.dtype) for result in results]

        return gradients(with_a_penalty, call, upstream), found

    expected = step()
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor):
        assert_equal(step(), expected)


def link_by_link(call):
    """A graph from below autograd has a node for each link, so it regroups none."""
    if "weight1" not in call:
        return run(call)
    first = without(call, "weight1", "weight2", "bias1", "bias2", "activation")
    (normed,) = run(first | {"weight": call["weight1"], "bias": call["bias1"]})
    return (torch.nn.functional.linear(normed, call["weight2"]) + call["bias2"],)


@pytest.mark.parametrize("name", ENDING_IN_A_LINEAR)
def test_a_graph_that_is_traced_without_its_backward_pass_still_trains(name):
    (call,) = make_layers(name, 1)
    names = tensors_of(call)
    traced = make_fx(lambda tensors: run(call | tensors))({each: call[each] for each in names})
    upstream = correlated_upstream(call)
    found = gradients(lambda c: traced({each: c[each] for each in names}), call, upstream)
    assert_equal(found, gradients(link_by_link, call, upstream))


def as_inductor_runs_it(module, _inputs):
    """Drops the copies that Inductor would not make."""
    savable = torch.ops.freenorm._identity.default
    for node in module.graph.find_nodes(op="call_function", target=savable):
        node.replace_all_uses_with(node.args[0])
        module.graph.erase_node(node)
    module.recompile()
    return make_boxed_func(module.forward)


def partitioned(function, layers, **options):
    """Compiles with Inductor's partitioner, and generates no code."""
    torch.compiler.reset()
    backend = aot_autograd(
        fw_compiler=as_inductor_runs_it,
        partition_fn=min_cut_rematerialization_partition,
        decompositions=get_decompositions([torch.ops.aten.native_layer_norm]),
    )
    return torch.compile(stack, backend=backend, fullgraph=True)(function, layers, **options)


def activations_saved_by(output):
    return sum(tensor.numel() for tensor in output.grad_fn.saved_tensors if len(tensor) == ROWS)


@pytest.mark.parametrize("name", LAYERS)
def test_compiled_code_saves_each_layers_input_and_recomputes_from_that(name):
    layers = make_layers(name)
    output = partitioned(run, layers)
    assert activations_saved_by(output) == DEPTH * ROWS * WIDTH
    assert_no_dearer(output, partitioned(unfused, layers), layers)


def test_a_frozen_layer_is_not_recomputed():
    frozen, trained = make_layers("norm_mlp", 2)
    layers = [map_tensors(torch.Tensor.detach, frozen), trained]
    flops = backward_costs(partitioned(run, layers), layers)[0]
    assert flops <= backward_costs(partitioned(unfused, layers), layers)[0]


@pytest.mark.parametrize("compiles", [False, True])
def test_selective_checkpointing_gives_the_same_gradients(compiles):
    layers = make_layers("norm_mlp", 2)
    policy = partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    output = (partitioned if compiles else stack)(run, layers, context_fn=policy)
    assert_equal(backward_costs(output, layers)[2], backward_costs(stack(run, layers), layers)[2])


@torch._functorch.config.patch(enable_autograd_cache=False)
def test_inductor_makes_no_copy_of_a_result_that_it_saves():
    """These graphs have only our operators, so no C++ is compiled."""
    layers = make_layers("norm", 2)
    compiled = torch.compile(stack, options={"cpp.vec_isa_ok": False, "fx_graph_cache": False})
    output, (code,) = run_and_get_code(compiled, run, layers)
    assert_equal(output, stack(run, layers))
    assert activations_saved_by(output) == 2 * ROWS * WIDTH
    assert re.findall(r"buf\d+ = torch.ops.freenorm.(\w+)", code) == ["_norm", "_norm"]


@pytest.mark.hopper
@pytest.mark.parametrize("compiles", [False, True])
def test_the_peak_on_a_gpu(compiles):
    options = {"device": "cuda", "dtype": torch.bfloat16}
    settings = {"bias": False, "norm": "rms", "activation": "silu", "gated": True}
    layers = [freenorm.nn.NormMLP(1024, 3072, **settings, **options) for _ in range(4)]
    x = torch.randn(16384, 1024, **options, requires_grad=True)
    leaves = [x, *(parameter for layer in layers for parameter in layer.parameters())]

    def written_out(layer, x):
        normed = torch.nn.functional.rms_norm(x, x.shape[-1:], layer.norm.weight, 1e-5)
        return x + layer.down(torch.nn.functional.silu(layer.gate(normed)) * layer.up(normed))

    def peak(function):
        def model(x):
            for layer in layers:
                x = checkpoint(partial(function, layer), x, use_reentrant=False)
            return x

        torch.compiler.reset()
        step = torch.compile(model, fullgraph=True) if compiles else model
        for _ in range(2):  # The first step compiles.
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            torch.autograd.grad(step(x), leaves, x.detach())
        return torch.cuda.max_memory_allocated() - before

    assert peak(lambda layer, x: layer(x)) <= peak(written_out)
