"""Inputs that break kernels like ours, in each function of rows and on each kind of path."""

import pytest
import torch
import torch.nn.functional as F

from support.calls import EVERYTHING, MATRICES, VECTORS, run
from support.cases import each_case, on
from support.gradients import assert_step_matches, correlated_upstream, tensors_of
from support.linear_calls import BACKWARD_OPTIONS, make_backward_call
from support.operations import FUNCTIONS, OPERATIONS, WIDTH, WITH_NORMS
from support.paths import TRAINING_PATHS, BothPasses, Path, poison_free_memory

pytestmark = pytest.mark.usefixtures("through_the_operators")


SETTINGS = {"norm": "layer", "options": EVERYTHING, "activation": "silu", "gated": True}
each_function_and_path = each_case(on(FUNCTIONS, TRAINING_PATHS, **SETTINGS))


@each_case(on(WITH_NORMS, TRAINING_PATHS, **SETTINGS))
def test_a_step_with_zeros_in_the_gain(case):
    call = case.make(m=600)
    call["norm_weight"] = torch.tensor([0, -2, 2**-12, 3]).repeat(WIDTH // 4).to(call["x"])
    case.check_step(call)


@each_function_and_path
def test_a_step_on_one_row_with_any_stride(case):
    call = case.make(m=1, k=256, n=256)
    rows = {"x", *MATRICES} & call.keys()
    case.check_step(call | {each: call[each].as_strided((1, 256), (1, 1)) for each in rows})


@each_function_and_path
def test_a_compiled_step_on_a_permuted_input(case):
    torch.compiler.reset()
    compiled = torch.compile(run, fullgraph=True, backend="aot_eager")
    call = case.make(m=300, options=VECTORS)
    call["x"] = call["x"].view(30, 10, -1).transpose(0, 1)
    upstream, wanted = correlated_upstream(call), tensors_of(call)
    found = case.operation.step(case.path, call, upstream, wanted, compiled)
    assert_step_matches(found, call, upstream, wanted)
    assert found[0].is_contiguous()


@pytest.mark.hopper
def test_offsets_past_32_bits_in_both_passes():
    """One test, since several processes would not have the memory for this at once."""
    many = 2**25 + 128
    buffer = torch.empty(many + 1, 64, device="cuda", dtype=torch.bfloat16).normal_()
    far = buffer.as_strided((3, 64), (2**30, 1))
    for name in FUNCTIONS:
        operation = OPERATIONS[name]
        call = operation.make("cuda", 0, 64, 64, **SETTINGS | {"options": VECTORS, "gated": False})
        for path in (BothPasses("unfused"), BothPasses("fused")):
            for x, grad in [(buffer[:-1], buffer[1:]), (far, buffer[1:4])]:
                results = operation.step(path, call | {"x": x}, [grad], ["x"])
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
        poison_free_memory()
        with Path("unfused").forced():
            (output,) = run({"x": x, "weight": weight, "norm": "rms"})
        parts = weight.split(2**27 // k)
        product = torch.cat([x[-4:].double() @ part.double().T for part in parts], 1)
        expected = F.rms_norm(product, (n,))
        torch.testing.assert_close(output[-4:].double(), expected, rtol=2**-6, atol=2**-6)
    del buffer, x, weight, parts
    torch.cuda.empty_cache()


def every_call(device):
    calls = [OPERATIONS[name].make(device, **SETTINGS) for name in FUNCTIONS]
    return [*calls, make_backward_call(device, norm="layer", options=BACKWARD_OPTIONS)]


def test_a_tensor_on_another_device_is_named(device):
    elsewhere = "cpu" if device == "cuda" else "meta"
    for call in every_call(device):
        for name in [name for name in call if isinstance(call[name], torch.Tensor)][1:]:
            with pytest.raises(ValueError, match=f"{name.removeprefix('norm_')} is on {elsewhere}"):
                run(call | {name: call[name].to(elsewhere)})
