"""Projections into heads against fp64, forward and backward, on each path."""

import random

import pytest
import torch

import freenorm
from support.baselines import assert_accurate, assert_rounds_to, exact, unfused
from support.calls import Tables, alt, arguments_of, explain, map_tensors, misaligned, run
from support.gradients import (
    TENSORS,
    assert_equal,
    assert_step_matches,
    check_both_directions,
    check_finite_differences,
    check_gradients,
    correlated_upstream,
    gradients,
    results_and_gradients,
    subsets,
)
from support.guard_bands import GuardBands
from support.linear_calls import make_heads_call, make_tables
from support.paths import (
    CPU,
    DECODE,
    PING_PONG,
    UNFUSED,
    CPUOperators,
    Path,
    kernels_run,
    on_hopper,
    poison_free_memory,
)

OPERATORS = pytest.param(CPUOperators("cpu"), id="cpu_operators")
TILED = [
    on_hopper(Path("unfused", PING_PONG), "ping_pong"),
    on_hopper(Path("unfused", (128, 256)), "interleaved"),
]
FUNCTIONS = ["linear", "norm_linear", "linear_norm_linear"]


@pytest.fixture(params=[CPU, OPERATORS, UNFUSED, *TILED, DECODE])
def path(request):
    with request.param.forced():
        yield request.param


@pytest.fixture(
    params=[CPU, OPERATORS, pytest.param(Path("fastest"), marks=pytest.mark.gpu, id="gpu")]
)
def device(request):
    with request.param.forced():
        yield request.param.device


def make(path, tokens=(3, 80), *arguments, **settings):
    if path.device == "cuda":
        poison_free_memory()
    tokens = (tokens[0], 16) if path.name == "decode" else tokens
    return make_heads_call(path.device, tokens, *arguments, **settings)


def check(call):
    assert_accurate(run(call), exact(call), unfused(call))


@pytest.mark.parametrize("qk_norm", ["rms", "layer", None])
@pytest.mark.parametrize("joined", [False, True])
def test_a_projection_trains_on_each_path(path, qk_norm, joined, dtype):
    size = 128 if joined else 64
    check_both_directions(
        make(path, size=size, qk_norm=qk_norm, joined=joined, biases=joined, dtype=dtype)
    )


@pytest.mark.parametrize("qk_norm", ["rms", None])
def test_heads_need_no_rope(path, qk_norm):
    check_both_directions(make(path, qk_norm=qk_norm, rope=None, joined=True, biases=True))


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize("joined", [False, True])
def test_each_function_takes_heads(device, function, joined):
    check_both_directions(make_heads_call(device, function=function, joined=joined, biases=True))


@pytest.mark.parametrize("counts", [(2,), (2, 1), (0, 2, 1), (2, 0, 1), (2, 1, 0)], ids=str)
def test_any_kind_of_head_may_be_missing(device, counts):
    check_both_directions(make_heads_call(device, counts=counts, biases=all(counts)))
    if len(counts) == 3:
        check_both_directions(make_heads_call(device, counts=counts, joined=True, biases=True))


def test_an_affine_for_each_sample_comes_before_the_heads(device):
    call = make_heads_call(device, function="norm_linear")
    check_both_directions(call | {"norm_weight": 1 + torch.randn(3, 1, 72).to(call["x"]) / 4})


def random_rope(choose, device, tokens, size):
    dim, interleaved = choose([size, size, size // 4 * 2, 2]), choose([False, True])
    rows = choose([tokens[1:], (tokens[1] + 3,), (1, tokens[1]), tokens, (tokens[0], 1), None])
    tables = make_tables(device, *rows or (29,), dim // 2)
    if choose([False, True]):  # Each angle twice, as `transformers` has them.
        tables = [it.repeat_interleave(2, -1) if interleaved else it.tile(2) for it in tables]
    positions = None
    if rows is None:
        shape, dtype = choose([tokens, tokens[1:]]), choose([torch.int32, torch.int64])
        positions = torch.randint(29, shape, device=device, dtype=dtype)
    return freenorm.RoPE(*tables, positions, interleaved, dim)._asdict()


@pytest.mark.random_cases(0.27)
def test_random_options(device, seed):
    choose = random.Random(seed).choice
    tokens, size = (choose([1, 3]), choose([1, 16, 67, 200])), choose([6, 64, 80, 128, 256])
    dtype = choose([torch.bfloat16, torch.float16])
    call = make_heads_call(
        device,
        tokens,
        choose([8, 72, 257]),
        size,
        function=choose(FUNCTIONS),
        counts=choose([(1, 1, 1), (3, 1, 2)]),
        joined=choose([False, True]),
        qk_norm=choose(["rms", "layer", None]),
        biases=choose([False, True]),
        rope=random_rope(choose, device, tokens, size),
        dtype=dtype,
        fp32=choose([False, True]),
    ) | {"qk_zero_centered": choose([False, True])}
    upstream = [each / 8 for each in correlated_upstream(call)]
    assert_step_matches(results_and_gradients(run, call, upstream), call, upstream, TENSORS)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("dim", [32, 64, 128])
def test_each_layout_of_rotation_with_16_bit_tables(path, interleaved, dim):
    cos, sin = make_tables(path.device, 300, dim // 2, dtype=torch.bfloat16)
    check(
        make(path, size=128, rope={"cos": cos, "sin": sin, "interleaved": interleaved, "dim": dim})
    )


@pytest.mark.parametrize("tokens", [(), (5,), (2, 1, 3), (0, 4), (2, 0)], ids=str)
def test_any_leading_dimensions(device, tokens):
    call = make_heads_call(device, tokens, biases=True)
    shapes = [each.shape for each in freenorm.linear(**arguments_of(call))]
    assert shapes == [(*tokens, count, 64) for count in (3, 2, 1)]
    upstream = [torch.randn_like(each) for each in unfused(call)]
    assert_step_matches(results_and_gradients(run, call, upstream), call, upstream, TENSORS)


@pytest.mark.usefixtures("through_the_operators")
@pytest.mark.parametrize("checker", [torch.autograd.gradcheck, torch.autograd.gradgradcheck])
def test_a_joined_weight_against_finite_differences(checker, norm):
    settings = {"qk_norm": norm, "rope": {"dim": 2}, "dtype": torch.float64, "counts": (1, 1, 1)}
    call = make_heads_call("cpu", (2,), 2, 4, joined=True, biases=True, **settings)
    check_finite_differences(checker, call)


def test_separate_weights_have_gradients_of_the_second_order(device):
    call = make_heads_call(device, (40,), 16, 8, biases=True)
    upstream, direction = correlated_upstream(call), [torch.randn_like(call["x"])]

    def grad_x(function):
        def of(c):
            grads = [each.to(c["x"].dtype) for each in upstream]
            return torch.autograd.grad(function(c), c["x"], grads, create_graph=True)

        return of

    wanted = ["x", "weight", "q_weight", "k_weight"]
    truths = gradients(grad_x(unfused), map_tensors(torch.Tensor.double, call), direction, wanted)
    for grad, truth in zip(gradients(grad_x(run), call, direction, wanted), truths, strict=True):
        assert (grad - truth).norm() < 0.02 * truth.norm()


def test_every_subset_of_leaves_gets_its_gradients(device):
    call = make_heads_call(device, (2, 24), 16, 8, joined=True, biases=True)
    upstream = correlated_upstream(call)
    for wanted in subsets(["x", "weight", "bias", "q_weight", "k_bias"]):
        check_gradients(run, call, upstream, wanted)


@pytest.mark.parametrize("joined", [False, True])
@pytest.mark.parametrize("used", [0, 1, 2])
def test_a_result_may_go_unused(device, joined, used):
    call = make_heads_call(device, joined=joined, biases=True)
    upstream = correlated_upstream(call)
    zeros = [grad * (index == used) for index, grad in enumerate(upstream)]
    found = gradients(lambda c: [run(c)[used]], call, [upstream[used]], ["x"])
    torch.testing.assert_close(found, gradients(run, call, zeros, ["x"]), rtol=0.02, atol=0.02)


@pytest.mark.parametrize("joined", [False, True])
def test_gradients_may_have_attentions_strides(device, joined):
    call = make_heads_call(device, joined=joined)

    def heads_first(c):
        return [each.transpose(1, 2) for each in freenorm.linear(**arguments_of(c))]

    upstream = correlated_upstream(call)
    transposed = [it.unflatten(-1, (-1, 64)).transpose(1, 2).contiguous() for it in upstream]
    assert_equal(gradients(heads_first, call, transposed), gradients(run, call, upstream))


def test_every_tensor_may_be_misaligned_or_transposed(device):
    call = make_heads_call(device, joined=True, biases=True)
    rope = call["rope"].rope
    call["rope"] = Tables(freenorm.RoPE(misaligned(rope.cos), rope.sin.T.contiguous().T))
    check_both_directions(map_tensors(misaligned, call))
    check_both_directions(call | {"weight": call["weight"].T.contiguous().T})


@pytest.mark.parametrize("position", [-1, 29, 2**32 + 3])
def test_a_position_outside_the_tables_gives_nan_in_its_row_alone(path, position):
    cos, sin = make_tables(path.device, 29, 32)
    call = make(path)
    positions = torch.randint(29, call["x"].shape[:-1], device=path.device)
    call["rope"] = Tables(freenorm.RoPE(cos, sin, positions))
    expected = run(call)
    positions[1, 7] = position
    for each in expected[:2]:
        each[1, 7] = torch.nan
    torch.testing.assert_close(run(call), expected, rtol=0, atol=0, equal_nan=True)


def test_a_nan_row_spoils_no_other(path):
    call = make(path, qk_norm="layer")
    expected = run(call)
    call["x"][2, 5, 3] = torch.nan
    for each in expected:
        each[2, 5] = torch.nan
    torch.testing.assert_close(run(call), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("path", [CPU, UNFUSED, *TILED], indirect=True)
def test_a_head_is_normalized_before_it_is_rounded(path):
    signs = alt(128, path.device)
    x = torch.ones(128, 8, device=path.device)
    weight = torch.zeros(128, 8, device=path.device)
    weight[:, 0], weight[:, 1] = 8192, signs
    layer = freenorm.QKNorm("layer")
    # The unfused path rounds a product in bf16, as PyTorch does, which leaves these heads constant.
    found = freenorm.linear(x.bfloat16(), weight.bfloat16(), head_dim=128, qk_norm=layer)
    assert_rounds_to(found, 0 if path == Path("unfused") else signs)
    large = (200 * x).half(), torch.full_like(weight, 100).half()
    assert_rounds_to(freenorm.linear(*large, head_dim=128, qk_norm=freenorm.QKNorm("rms")), 1)


def test_an_fp32_gain_is_not_rounded(path):
    x = torch.eye(8, device=path.device, dtype=torch.bfloat16)
    gain = torch.full([64], 1 + 2**-9, device=path.device)
    norm = freenorm.QKNorm("rms", gain, q_bias=-torch.ones_like(gain), eps=0)
    assert_rounds_to(freenorm.linear(x, x.new_ones(64, 8), head_dim=64, qk_norm=norm), 2**-9)


@pytest.mark.parametrize("path", TILED, indirect=True)
@pytest.mark.parametrize("function", ["linear", "norm_linear"])
def test_the_heads_are_transformed_in_our_gemm(path, function):
    call = make(path, function=function)
    assert explain(call).is_ours
    kernels = kernels_run(lambda: run(call))
    assert len(kernels) == 2 + (function == "norm_linear")
    assert "TransformHeads" in kernels[-1]


@pytest.mark.parametrize("path", [UNFUSED, *TILED, DECODE], indirect=True)
def test_nothing_outside_a_tensor_is_touched(path):
    bands = GuardBands("cuda")
    call = make(path, (3, 67), biases=True)
    cos, sin = map(bands.input, make_tables("cuda", call["x"].shape[1], 32))
    call = map_tensors(bands.input, call) | {"rope": Tables(freenorm.RoPE(cos, sin))}
    upstream = correlated_upstream(call)
    with bands.around_allocations():
        found = results_and_gradients(run, call, upstream)
    bands.assert_intact()
    assert_step_matches(found, call, upstream, TENSORS)


@pytest.mark.parametrize("path", [UNFUSED, TILED[0]], indirect=True)
@pytest.mark.parametrize("length", [1008, 1001])
def test_each_row_batch_keeps_its_positions(path, length):
    """The normalized rows take more than one batch, whose length the sequences' does not divide."""
    call = make(path, (35, length), 4096, function="norm_linear", counts=(1, 1, 1))
    last = call | {"x": call["x"][-2:]}
    assert_accurate([each[-2:] for each in run(call)], exact(last), unfused(last))
    upstream = [torch.zeros_like(each) for each in run(call)]
    for padded, own in zip(upstream, correlated_upstream(last), strict=True):
        padded[-2:] = own
    wanted = ["q_weight", "k_weight"]
    truths = gradients(
        unfused, map_tensors(torch.Tensor.double, last), [it[-2:] for it in upstream], wanted
    )
    for grad, truth in zip(gradients(run, call, upstream, wanted), truths, strict=True):
        assert (grad - truth).norm() < 2**-7 * truth.norm()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("size", "counts"), [(64, (32, 8, 8)), (128, (16, 8, 8)), (256, (4, 1, 1))]
)
def test_real_models_train_with_the_same_bits_every_time(size, counts):
    call = make_heads_call("cuda", (4, 2048), 1152, size, function="norm_linear", counts=counts)
    upstream = correlated_upstream(call)
    first = results_and_gradients(run, call, upstream)
    assert_step_matches(first, call, upstream, TENSORS)
    for _ in range(20):
        assert_equal(results_and_gradients(run, call, upstream), first)
