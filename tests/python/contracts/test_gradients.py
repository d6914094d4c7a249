"""What autograd must do for every operation."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

from support.baselines import ACTIVATIONS, assert_accurate, unfused
from support.calls import EVERYTHING, MATRICES, VECTORS, make_call, map_tensors, misaligned, run
from support.gradients import (
    LINEAR_TENSORS,
    TENSORS,
    assert_equal,
    assert_gradients_accurate,
    check_finite_differences,
    check_gradients,
    correlated_upstream,
    exact_gradients,
    gradients,
    gradients_into_poison,
    subsets,
    tensors_of,
)
from support.operations import CURVED, FUNCTIONS, LINEAR, OPERATIONS, OPTIONS, WIDTH

pytestmark = pytest.mark.usefixtures("through_the_operators")

CHECKS = [torch.autograd.gradcheck, torch.autograd.gradgradcheck]
plain_and_everything = pytest.mark.parametrize("options", [(), OPTIONS], ids=["plain", "all"])


@pytest.fixture
def device(planned_or_unfused):
    return planned_or_unfused


@pytest.mark.parametrize("check", CHECKS)
@plain_and_everything
def test_against_finite_differences(operation, check, norm, options):
    m = 7 if operation.rows >= 2 * WIDTH else 2
    call = operation.make("cpu", m, 4, 3, norm=norm, dtype=torch.float64, options=options)
    check_finite_differences(check, call)


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("activation", list(ACTIVATIONS)[1:])
@pytest.mark.parametrize(
    ("name", "norm"), [("norm_linear", "rms"), ("linear_norm_linear", "layer")]
)
def test_each_activation_against_finite_differences(name, norm, activation, check):
    call = OPERATIONS[name].make(
        "cpu", 3, 4, 5, norm=norm, dtype=torch.float64, options=VECTORS, activation=activation
    )
    check_finite_differences(check, call)


@pytest.mark.parametrize("fp32", [(), (*VECTORS, "residual")], ids=["narrow", "fp32"])
def test_linear_norm_on_each_path(path, norm, dtype, fp32):
    call = make_call(
        path.device, 200, 136, 1024, norm=norm, dtype=dtype, options=EVERYTHING, fp32=fp32
    )
    with path.forced():
        check_gradients(run, call)


@pytest.mark.parametrize("leading", [(), (20, 1, 15)], ids=str)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_any_leading_dimensions(device, name, norm, leading):
    call = OPERATIONS[name].make(device, torch.Size(leading).numel(), norm=norm, options=OPTIONS)
    for each in {"x", *MATRICES} & call.keys():
        call[each] = call[each].view(*leading, -1).transpose(0, max(len(leading) - 1, 0))
    check_gradients(run, call)


@pytest.mark.parametrize("name", [name for name in LINEAR if OPERATIONS[name].has_norm])
def test_gradients_with_zeros_in_the_gain(device, name, norm):
    call = OPERATIONS[name].make(device, norm=norm, options=VECTORS)
    call["norm_weight"] = torch.tensor([0, -2, 2.0**-12, 3]).repeat(WIDTH // 4).to(call["x"])
    check_gradients(run, call)


def test_rows_of_zeros_have_finite_gradients(device, operation, norm):
    call = operation.make(device, norm=norm, options=["norm_weight"])
    call["x"][::3] = 0
    check_gradients(run, call)


@pytest.mark.parametrize("name", ["norm", "norm_linear", "norm_linear_regrouped", "norm_mlp"])
def test_gradients_of_rows_with_a_large_mean(device, name):
    call = OPERATIONS[name].make(device, norm="layer", options=VECTORS)
    check_gradients(run, call | {"x": 1024 + 8 * call["x"]})


def test_a_nan_row_spoils_no_other_rows_gradient(device, operation, norm):
    call = operation.make(device, norm=norm, options=VECTORS)
    upstream = correlated_upstream(call)
    call["x"][77, 5] = upstream[0][3, 9] = torch.nan
    grad_x = gradients(run, call, upstream)[0]
    spoiled = (~grad_x.isfinite()).any(dim=1).nonzero().flatten().tolist()
    assert spoiled == ([3, 77] if operation.has_norm else [3])


@plain_and_everything
def test_strided_upstream_gradients(device, operation, norm, options):
    call = operation.make(device, norm=norm, options=options)
    m = operation.rows
    for strides in [(0, 0), (0, 1), (1, m), (2 * WIDTH, 2)]:
        upstream = [
            (0.5 + torch.randn(2 * m * WIDTH)).to(result).as_strided((m, WIDTH), strides)
            for result in unfused(call)
        ]
        packed = gradients(run, call, [grad.contiguous() for grad in upstream])
        torch.testing.assert_close(gradients(run, call, upstream), packed, rtol=0.02, atol=0.02)


def test_each_tensor_misaligned(device, operation):
    call = operation.make(device, norm="layer", options=EVERYTHING)
    upstream = correlated_upstream(call)
    check_gradients(run, call, [misaligned(grad) for grad in upstream])
    for name in tensors_of(call):
        check_gradients(run, call | {name: misaligned(call[name])}, upstream)


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_long_sums_are_taken_in_fp32(device, name, frozen):
    call = OPERATIONS[name].make(device, 4096, 64, 64, norm="layer", options=VECTORS)
    weights = {"weight", "weight2", "up_weight", "down_weight"} & call.keys()
    call |= {each: torch.eye(64).to(call["x"]) for each in weights}
    later_biases = {
        "norm_linear": ["bias"],
        "linear_norm_linear": ["bias2"],
        "norm_mlp": ["up_bias", "down_bias"],
    }
    last_bias = next(
        each for each in ("post_norm_bias", "norm_bias", "bias", "down_bias") if each in call
    )
    sums = [*later_biases.get(name, []), last_bias]
    wanted = sums if frozen else [*sums, *TENSORS]
    grads = gradients(run, call, [torch.ones(4096, 64, device=device)], wanted)
    assert torch.stack(grads[: len(sums)]).eq(4096).all()


@pytest.mark.parametrize("name", FUNCTIONS)
@plain_and_everything
def test_no_rows_give_zero_parameter_gradients(device, name, norm, options):
    call = OPERATIONS[name].make(device, 0, norm=norm, options=options, activation="gelu")
    zeros = [torch.zeros_like(call[each]) for each in tensors_of(call)]
    assert_equal(gradients(run, call, unfused(call)), zeros)


def test_every_subset_of_leaves_gets_accurate_gradients(device, operation):
    call = operation.make(device, norm="layer", options=EVERYTHING, activation="silu")
    names, upstream = tensors_of(call), correlated_upstream(call)
    exact = dict(zip(names, exact_gradients(call, upstream), strict=True))
    baseline = dict(zip(names, gradients(unfused, call, upstream), strict=True))
    for wanted in subsets(names):
        grads = gradients(run, call, upstream, wanted)
        assert_accurate(grads, map(exact.get, wanted), map(baseline.get, wanted))


def test_every_subset_of_linear_norms_leaves_gets_the_same_gradients(device):
    call = make_call(device, 16, 16, 16, norm="layer", options=EVERYTHING)
    names, upstream = tensors_of(call), correlated_upstream(call)
    everything = dict(zip(names, gradients(run, call, upstream), strict=True))
    for wanted in subsets(names):
        assert_equal(gradients(run, call, upstream, wanted), [everything[name] for name in wanted])


def test_a_shared_upstream_gradient_and_the_inputs_are_not_modified(device, operation, norm):
    call = operation.make(device, norm=norm, options=(*VECTORS, *MATRICES))
    upstream = correlated_upstream(call)
    inputs = [*upstream, *(call[name] for name in tensors_of(call))]
    before = map_tensors(torch.clone, inputs)

    change = (
        {"eps": 1.0}
        if operation.has_norm
        else {"down_bias" if operation.has_gate else "bias": None}
    )

    def twice(function):
        return lambda c: (function(c)[0] + function(c | change)[0] + c["x"],)

    grads = gradients(twice(run), call, upstream)
    assert_equal(inputs, before)
    assert_gradients_accurate(grads, call, upstream, baseline=twice(unfused))


@pytest.mark.parametrize(
    ("options", "activation"), [((), None), (("return_sum",), "relu"), (EVERYTHING, "gelu")]
)
def test_results_may_be_modified_in_place(device, operation, options, activation):
    call = operation.make(device, norm="layer", options=options, activation=activation)
    upstream = correlated_upstream(call)
    grads = gradients(lambda c: [result.mul_(-2) for result in run(c)], call, upstream)
    assert_equal(grads, gradients(lambda c: [result * -2 for result in run(c)], call, upstream))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_and_retained_graphs_change_nothing(device, operation, norm, reentrant):
    call = operation.make(device, norm=norm, options=EVERYTHING, activation="gelu")
    upstream = correlated_upstream(call)
    expected = gradients(run, call, upstream)
    leaves = [call[name].requires_grad_() for name in tensors_of(call)]
    results = checkpoint(lambda x: run(call | {"x": x}), call["x"], use_reentrant=reentrant)
    for _ in range(2):
        torch.autograd.backward(results, upstream, retain_graph=True)
        assert_equal([leaf.grad for leaf in leaves], expected)
        for leaf in leaves:
            leaf.grad = None


@pytest.mark.parametrize("options", [(), ("norm_weight", "residual")], ids=["plain", "more"])
@pytest.mark.parametrize("name", CURVED)
def test_second_order_gradients_in_16_bits(device, name, norm, options):
    # With no norm after it, a residual has no part in the gradient of x.
    options = options if OPERATIONS[name].has_norm else ()
    call = OPERATIONS[name].make(device, norm=norm, options=options, activation="silu")
    (upstream,) = correlated_upstream(call)

    def first_order(function):
        def grad_x(c):
            grad = upstream.to(c["x"].dtype)
            return torch.autograd.grad(function(c), c["x"], grad, create_graph=True)

        return grad_x

    direction = [torch.randn_like(call["x"])]
    exact = exact_gradients(call, direction, function=first_order(unfused))
    for grad, truth in zip(gradients(first_order(run), call, direction), exact, strict=True):
        assert (grad - truth).norm() < 0.02 * truth.norm()


def test_autocast_follows_each_region_and_gives_fp32_gradients(device, operation):
    options = (*VECTORS, "residual", "return_sum")
    call = operation.make(device, norm="layer", dtype=torch.float32, options=options)
    upstream = correlated_upstream(call)
    exact = exact_gradients(call, upstream)
    is_sum = operation.adds_input or ("residual" in call and not operation.has_norm)
    for region in (torch.bfloat16, torch.float16):
        with torch.autocast(device, region):
            assert run(call)[0].dtype == (torch.float32 if is_sum else region)
            grads = gradients(run, call, upstream)
        for grad, truth in zip(grads, exact, strict=True):
            assert grad.dtype == torch.float32
            assert (grad - truth).norm() < 2 * torch.finfo(region).eps * truth.norm()


@pytest.mark.parametrize("name", FUNCTIONS)
def test_vmap_over_inputs_and_over_gradients(device, name, norm):
    call = OPERATIONS[name].make(device, 8, norm=norm, options=VECTORS, activation="gelu")
    x = call["x"].requires_grad_()
    batch = torch.stack([x, -x])
    outputs = torch.vmap(lambda each: run(call | {"x": each})[0])(batch)
    assert_equal(outputs, run(call | {"x": batch})[0])

    def backward(grad):
        return torch.autograd.grad(outputs[0], x, grad, retain_graph=True)[0]

    grads = torch.randn_like(outputs)
    for found, grad in zip(torch.vmap(backward)(grads), grads, strict=True):
        assert_gradients_accurate([found], call, [grad], ["x"])


@pytest.mark.parametrize("activation", list(ACTIVATIONS)[1:])
def test_a_preactivation_below_fp16s_range_has_a_finite_gradient(device, activation):
    call = OPERATIONS["norm_linear"].make(
        device, norm="rms", dtype=torch.float16, activation=activation
    )
    call["x"].abs_()
    call["weight"][0] = -20000
    upstream = torch.ones(len(call["x"]), WIDTH, device=device)
    upstream[:, 0] = 2**-10
    assert all(grad.isfinite().all() for grad in gradients(run, call, [upstream]))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_cpu_path_differentiates_without_the_operators(monkeypatch, name, norm):
    monkeypatch.undo()
    assert not check_gradients(run, OPERATIONS[name].make("cpu", norm=norm, options=EVERYTHING))


@pytest.mark.parametrize("name", FUNCTIONS)
@settings(max_examples=30)
@given(
    m=st.integers(16, 700),
    widths=st.tuples(
        *[st.integers(4, 40).map(lambda eighths: 8 * eighths) | st.integers(32, 320)] * 2
    ),
    choices=st.fixed_dictionaries(
        {
            "norm": st.sampled_from(["rms", "layer"]),
            "dtype": st.sampled_from([torch.bfloat16, torch.float16]),
            "activation": st.sampled_from([None, "relu", "gelu_tanh"]),
            "options": st.lists(st.sampled_from(OPTIONS), unique=True),
            "fp32": st.sets(st.sampled_from([*VECTORS, "residual"])),
        }
    ),
    frozen=st.sets(st.sampled_from(LINEAR_TENSORS)),
)
def test_random_calls_match_fp64(device, name, m, widths, choices, frozen):
    torch.manual_seed(m)
    if "mlp" in name and choices["activation"] == "relu":
        # Hardly a row would be clear of its kink.
        choices = choices | {"activation": "relu2"}
    # The errors of a short fp32 vector are too few to compare, so several draws are pooled.
    draws = -(-256 // min(widths)) if choices["fp32"] & set(VECTORS) else 1
    found = []
    for _ in range(draws):
        call = OPERATIONS[name].make(device, m, *widths, **choices)
        wanted = [each for each in tensors_of(call) if each not in frozen] or ["x"]
        upstream = correlated_upstream(call)
        grads, _ = gradients_into_poison(run, call, upstream, wanted)
        truths = exact_gradients(call, upstream, wanted)
        found.append((grads, truths, gradients(unfused, call, upstream, wanted)))
    pooled = (map(torch.stack, zip(*side, strict=True)) for side in zip(*found, strict=True))
    assert_accurate(*pooled)
