"""The options, shapes and numerics of linear_norm_backward, on every path."""

import pytest
import torch

from support.baselines import assert_accurate, exact, unfused
from support.calls import alt, explain, map_tensors, run
from support.gradients import assert_equal, gradients
from support.linear_calls import BACKWARD_OPTIONS, make_backward_call
from support.paths import CPU, PLANNED

OPTIONS = (*BACKWARD_OPTIONS, "transposed")
ROWS = ("grad_output", "normalized", "rstd", "grad_sum")


def test_it_is_the_gradient_that_autograd_finds(norm):
    call = make_backward_call("cpu", 5, 6, 7, norm=norm, dtype=torch.float64, options=OPTIONS)
    x = 1 + 3 * torch.randn(5, 7, dtype=torch.float64)
    centered = x - x.mean(-1, keepdim=True) * (norm == "layer")
    rstd = (centered.square().mean(-1) + 1e-5).rsqrt()
    call |= {"normalized": centered * rstd[:, None], "rstd": rstd}
    shared = {name: call[name] for name in ("weight", "norm", "norm_weight", "zero_centered")}
    layer = shared | {"x": x, "activation": None}
    (grad_x,) = gradients(unfused, layer, [call["grad_output"]], ["x"])
    for function in (run, unfused):
        torch.testing.assert_close(function(call)[0], grad_x + call["grad_sum"])


@pytest.mark.parametrize("path", [CPU, PLANNED])
def test_normalized_may_be_fp32(path, norm):
    path.check(make_backward_call(path.device, norm=norm, options=OPTIONS, fp32=["normalized"]))


def test_an_fp32_grad_sum_is_not_rounded(path, norm):
    call = make_backward_call(path.device, norm=norm, options=OPTIONS, fp32=["grad_sum"])
    call["grad_output"].zero_()
    assert_equal(path.run(call), [call["grad_sum"]])


def test_autocast_rounds_only_grad_output_and_the_weight(path, dtype):
    fp32 = ["grad_output", "weight", "norm_weight"]
    call = make_backward_call(
        path.device, norm="layer", dtype=dtype, options=["norm_weight"], fp32=fp32
    )
    with torch.autocast(path.device, dtype):
        results = path.run(call)
    rounded = call | {name: call[name].to(dtype) for name in fp32[:2]}
    assert_accurate(results, exact(rounded), unfused(rounded))


@pytest.mark.parametrize("leading", [(), (1,), (3, 5), (2, 1, 3, 4)], ids=str)
def test_any_leading_dimensions_and_each_shape_of_rstd(path, leading):
    m = torch.Size(leading).numel()
    call = make_backward_call(path.device, m, norm="layer", options=OPTIONS)
    call |= {name: call[name].view(*leading, -1) for name in ROWS}
    for shape in (leading, (*leading, 1), (m,)):
        assert path.check(call | {"rstd": call["rstd"].view(shape)})[0].is_contiguous()


def test_a_gradient_that_is_one_value_expanded(path, norm):
    call = make_backward_call(path.device, norm=norm, options=OPTIONS)
    for name in ("grad_output", "grad_sum"):
        path.check(call | {name: call[name][0, 0].expand(128, 256)})


@pytest.mark.parametrize("n", [256, 264, 1024])
def test_a_product_with_a_large_mean_cancels_nothing(path, dtype, n):
    call = make_backward_call(path.device, 128, 8, n, norm="layer", dtype=dtype)
    call["grad_output"].fill_(1)
    call["weight"].zero_()
    call["weight"][0], call["weight"][1] = 8192, alt(n, path.device)
    call["normalized"][:] = alt(n // 2, path.device).repeat_interleave(2)  # Orthogonal to both.
    call["rstd"].fill_(1)
    (result,) = path.run(call)
    # The unfused path rounds a product in bf16, as PyTorch does, which leaves these rows constant.
    expected = 0 if path.name == "unfused" and dtype == torch.bfloat16 else alt(n, path.device)
    # An fp32 mean of 8192 is itself no closer than 2^-10.
    assert (result - expected).abs().max() <= 2**-8


@pytest.mark.parametrize(
    ("operands", "rstd"), [(2**9, 2**-12), (2**-10, 2**11)], ids=["huge", "tiny"]
)
@pytest.mark.parametrize("options", [(), ("norm_weight",)], ids="+".join)
def test_an_fp16_product_may_leave_fp16s_range(path, norm, operands, rstd, options):
    call = make_backward_call(path.device, norm=norm, dtype=torch.float16, options=options)
    for name, factor in {"grad_output": operands, "weight": operands, "rstd": rstd}.items():
        call[name] *= factor
    (truth,) = exact(call)
    bound = torch.finfo(torch.float16).eps * truth.norm()
    assert (path.run(call)[0] - truth).norm() < bound
    assert not (unfused(call)[0] - truth).norm() < bound


def test_a_gain_with_zeros_and_a_gain_of_zeros(path, norm, dtype):
    call = make_backward_call(path.device, norm=norm, dtype=dtype)
    gain = torch.tensor([0, -2, 2.0**-12, 3]).repeat(64).to(call["weight"])
    path.check(call | {"norm_weight": gain})
    assert not path.run(call | {"norm_weight": torch.zeros_like(gain)})[0].any()


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("name", ROWS)
def test_a_nan_or_an_infinity_stays_in_its_row(path, norm, dtype, name, value):
    call = make_backward_call(path.device, 200, 136, 392, norm=norm, dtype=dtype, options=OPTIONS)
    truth, baseline = exact(call), unfused(call)
    call[name].view(200, -1)[77, -1] = value
    (result,) = path.run(call)
    assert not result[77].isfinite().all()
    others = torch.arange(200, device=path.device) != 77
    assert_accurate([result[others]], [truth[0][others]], [baseline[0][others]])


def test_inputs_are_not_modified_and_the_result_needs_no_gradient(path):
    call = make_backward_call(path.device, norm="layer", options=OPTIONS)
    tensors = [each for each in call.values() if isinstance(each, torch.Tensor)]
    before = map_tensors(torch.clone, tensors)
    (result,) = path.run(map_tensors(torch.Tensor.requires_grad_, call))
    assert not result.requires_grad
    assert_equal(tensors, before)


def test_explain_says_that_a_cpu_runs_pytorch_operators():
    plan = explain(make_backward_call("cpu", norm="rms"))
    assert (plan.fused, plan.kernel) == (False, "PyTorch operators")


@pytest.mark.hopper
def test_explain_names_the_epilogue_or_the_reason():
    plan = explain(make_backward_call("cuda", 65536, norm="rms"))
    assert plan.fused
    assert plan.kernel.startswith("GEMM with a norm-backward epilogue")
    plan = explain(make_backward_call("cuda", n=257, norm="rms"))
    assert (plan.fused, plan.kernel) == (False, "cuBLASLt, then the streaming backward pass")
    assert "multiples of 8" in plan.reason


def test_given_eps_it_is_accurate_where_one_value_dominates_a_row(path, norm, dtype):
    call = make_backward_call(path.device, 200, 136, 1024, norm=norm, dtype=dtype)
    x = torch.randn(200, 1024, device=path.device).to(dtype).float()
    x[:, 5] = 3008
    centered = x - x.mean(-1, keepdim=True) * (norm == "layer")
    rstd = (centered.square().mean(-1) + 1e-5).rsqrt()
    call |= {"normalized": (centered * rstd[:, None]).to(dtype), "rstd": rstd, "eps": 1e-5}
    layer = {"x": x.to(dtype), "weight": call["weight"], "norm": norm, "activation": None}
    upstream = [call["grad_output"]]
    (usual,) = gradients(unfused, layer, upstream, ["x"])
    (truth,) = gradients(unfused, map_tensors(torch.Tensor.double, layer), upstream, ["x"])
    (found,) = path.run(call)
    assert (found - truth).norm() <= 1.5 * (usual - truth).norm()
    assert (found - truth)[:, 5].norm() <= 2 * (usual - truth).norm(dim=0).max()
