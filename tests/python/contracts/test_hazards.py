"""Inputs that break kernels like ours, for each linear operation and norm, on each kind of path."""

from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F

from support.baselines import assert_roughly_accurate, unfused
from support.calls import EVERYTHING, MATRICES, VECTORS, map_tensors, run
from support.gradients import correlated_upstream, results_and_gradients, tensors_of
from support.linear_calls import BACKWARD_OPTIONS, make_backward_call
from support.operations import FUNCTIONS, OPERATIONS
from support.paths import CPU, PLANNED, UNFUSED, Path, on_hopper, poison_free_memory

pytestmark = pytest.mark.usefixtures("through_the_operators")

FUSED = on_hopper(Path("fused"), "fused")
POST_NORMS = ["linear_norm", "linear_norm_linear", "mlp_norm"]
MLPS = ["norm_mlp", "mlp_norm"]

each_function = pytest.mark.parametrize("name", FUNCTIONS)
each_path = pytest.mark.parametrize("path", [CPU, UNFUSED, FUSED])


@contextmanager
def both_passes_on(path):
    if path.device == "cuda":
        poison_free_memory()
    with path.forced(), path.forced(backward=True):
        yield


def output_on(path, call):
    with both_passes_on(path):
        return run(call)[0]


def make(name, device, *shape, **settings):
    defaults = {"norm": "layer", "options": EVERYTHING, "activation": "silu"}
    gate = {"gated": True} if name in MLPS else {}
    return OPERATIONS[name].make(device, *shape, **defaults | gate | settings)


def assert_step_matches(results, call, upstream, wanted):
    wide = map_tensors(torch.Tensor.double, call)
    truths, usual = (results_and_gradients(unfused, it, upstream, wanted) for it in (wide, call))
    assert_roughly_accurate(results, truths, usual, call["x"].dtype, len(call["x"]))


def check_step(path, call, function=run):
    upstream, wanted = correlated_upstream(call), tensors_of(call)
    with both_passes_on(path):
        results = results_and_gradients(function, call, upstream, wanted)
    assert_step_matches(results, call, upstream, wanted)
    return results


@each_path
@each_function
def test_a_zero_gain(path, name):
    call = make(name, path.device, 600, 136, 136)
    call["norm_weight"] = torch.tensor([0, -2, 2**-12, 3]).repeat(34).to(call["x"])
    check_step(path, call)


@each_path
@each_function
def test_strides_of_size_one_dimensions_do_not_matter(path, name):
    call = make(name, path.device, 1, 256, 256)
    rows = {"x", *MATRICES} & call.keys()
    check_step(path, call | {each: call[each].as_strided((1, 256), (1, 1)) for each in rows})


@pytest.mark.parametrize("path", [CPU, UNFUSED, PLANNED])
@pytest.mark.parametrize("name", ["linear_norm_linear", *MLPS])
@pytest.mark.parametrize("width", [1, 7, 72, 257, 1000, 2056, 3584, 4104])
def test_odd_widths(path, name, width):
    last = {} if name == "norm_mlp" else {"p": 72}
    for k, n in [(width, 72), (72, width)]:
        check_step(path, make(name, path.device, 33, k, n, **last))
    if name == "mlp_norm":
        check_step(path, make(name, path.device, 33, 72, 72, p=width))


@pytest.mark.parametrize("path", [CPU, FUSED])
@pytest.mark.parametrize("name", ["norm_linear", "linear_norm_linear", *MLPS])
@pytest.mark.parametrize(("m", "n"), [(1, 768), (129, 1280), (385, 1800)])
def test_uneven_clusters(path, name, m, n):
    last = {"p": 72} if name == "linear_norm_linear" else {}
    shape = (n, 72) if name == "norm_linear" else (72, n)
    check_step(path, make(name, path.device, m, *shape, **last))


@pytest.mark.hopper
@pytest.mark.parametrize("name", ["linear_norm_linear", *MLPS])
@pytest.mark.parametrize("sm_count", [8, 9, 78])
def test_small_gpus(name, sm_count):
    for kind in ("fastest", "fused"):
        check_step(Path(kind, sm_count=sm_count), make(name, "cuda", 3000, 768, 768))


@pytest.mark.hopper
def test_offsets_past_32_bits_in_both_passes():
    """One test, since several processes would not have the memory for this at once."""
    many = 2**25 + 128
    buffer = torch.empty(many + 1, 64, device="cuda", dtype=torch.bfloat16).normal_()
    far = buffer.as_strided((3, 64), (2**30, 1))
    for name in FUNCTIONS:
        gate = {"gated": False} if name in MLPS else {}
        call = make(name, "cuda", 0, 64, 64, options=VECTORS, **gate)
        for path in (Path("unfused"), Path("fused")):
            for x, grad in [(buffer[:-1], buffer[1:]), (far, buffer[1:4])]:
                with both_passes_on(path):
                    results = results_and_gradients(run, call | {"x": x}, [grad], ["x"])
                results = [result[-256:].clone() for result in results]
                last_rows = call | {"x": x[-256:].contiguous()}
                assert_step_matches(results, last_rows, [grad[-256:]], ["x"])
    del buffer, far, x, grad, last_rows
    torch.cuda.empty_cache()


@pytest.mark.hopper
def test_operands_past_32_bits_reach_cublas_whole():
    """Slabs bound only the product, so x or the weight can pass 2^31 elements in one GEMM."""
    many, buffer = 2**19 + 128, torch.empty(2**32, device="cuda", dtype=torch.bfloat16).normal_()
    shapes = [(many, 4096, 64), (many, 4097, 63), (16, 4096, many), (16, 4097, many + 1)]
    shapes += [(300, 2**23 + 8, 8), (130, 2**24, 8), (8, 2**24, 130)]  # Rows of 16 and 32 MiB.
    for m, k, n in shapes:
        x, weight = buffer[: m * k].view(m, k), buffer[-n * k :].view(n, k)
        output = output_on(Path("unfused"), {"x": x, "weight": weight, "norm": "rms"})
        parts = weight.split(2**27 // k)
        product = torch.cat([x[-4:].double() @ part.double().T for part in parts], 1)
        expected = F.rms_norm(product, (n,))
        torch.testing.assert_close(output[-4:].double(), expected, rtol=2**-6, atol=2**-6)
    del buffer, x, weight, parts
    torch.cuda.empty_cache()


@each_path
@each_function
def test_compiled_with_a_permuted_input(path, name):
    torch.compiler.reset()
    compiled = torch.compile(run, fullgraph=True, backend="aot_eager")
    call = make(name, path.device, 300, options=VECTORS)
    call["x"] = call["x"].view(30, 10, -1).transpose(0, 1)
    assert check_step(path, call, compiled)[0].is_contiguous()


def every_call(device):
    calls = [make(name, device) for name in FUNCTIONS]
    return [*calls, make_backward_call(device, norm="layer", options=BACKWARD_OPTIONS)]


def test_a_tensor_on_another_device_is_named(device):
    elsewhere = "cpu" if device == "cuda" else "meta"
    for call in every_call(device):
        for name in [name for name in call if isinstance(call[name], torch.Tensor)][1:]:
            with pytest.raises(ValueError, match=f"{name.removeprefix('norm_')} is on {elsewhere}"):
                run(call | {name: call[name].to(elsewhere)})
