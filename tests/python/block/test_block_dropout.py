"""Dropout's mask: its definition, its statistics, its seed, and that every path has the same."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import freenorm
from freenorm._calls.dropout import Dropout, draw_seed, philox
from freenorm._ops import operators
from support.blocks import OPERATORS, PATHS, WITH_A_BRANCH, make_block, seed_generator
from support.gradients import OperatorCalls, assert_equal
from support.paths import CPU, FUSED, PLANNED, UNFUSED

on_each_device = pytest.mark.parametrize("path", [CPU, OPERATORS, PLANNED])


def factors(path, rows=(256,), n=264, rate=0.25, function="linear", dtype=torch.bfloat16):
    """What a function's dropout makes of a branch of ones."""
    x = torch.ones(*rows, n, device=path.device, dtype=dtype)
    weight = torch.eye(n, device=path.device, dtype=dtype)
    with path.forced():
        if function == "linear":
            return freenorm.linear(x, weight, dropout=rate)
        if function == "rms_norm":
            return freenorm.rms_norm(x, dropout=rate, return_sum=True)[1]
        return freenorm.linear_norm(x, weight, norm="rms", dropout=rate, return_sum=True)[1]


@pytest.mark.parametrize(
    ("counter", "key", "expected"),
    [  # The known answers that the generator's authors publish with Random123.
        ([0] * 4, 0, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
        ([0xFFFFFFFF] * 4, -1, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
        (
            [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
            0x299F31D0A4093822,
            [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
        ),
    ],
)
def test_the_generator_is_philox(counter, key, expected):
    assert torch.stack(philox(list(torch.tensor(counter)), torch.tensor(key))).tolist() == expected


def test_each_element_has_the_number_that_the_header_gives_it():
    seed = torch.tensor([-0x123456789ABCDEF])
    kept = Dropout(0.3, seed).is_kept(torch.Size([2, 3, 21])).view(6, 21)
    for row in range(6):
        for column in range(21):
            words = philox(list(torch.tensor([column // 8, row, 0, 0])), seed)
            number = int(words[column % 8 // 2]) >> 16 * (column % 2) & 0xFFFF
            assert kept[row, column] == (number >= round(0.3 * 65536))


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(300, 264), (7, 3, 13), (5,), (0, 8), (70000, 8)], ids=str)
@pytest.mark.parametrize("rate", [0.1, 0.5, 1.0])
def test_the_kernel_of_the_factors_has_the_bits_of_the_integer_operators(shape, rate):
    like = torch.empty(shape, device="cuda")
    for seed in (draw_seed(like.device), torch.tensor([-1], device="cuda")):
        found = operators.dropout_factors(like, Dropout(rate, seed)).cpu()
        expected = operators.dropout_factors.reference(like.cpu(), Dropout(rate, seed.cpu()))
        torch.testing.assert_close(found, expected, rtol=1e-6, atol=0)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("function", ["linear", "rms_norm", "linear_norm"])
def test_every_path_has_the_same_mask(path, function):
    device = torch.device(path.device)
    seed_generator(device)
    expected = Dropout(0.25, draw_seed(device).cpu()).is_kept(torch.Size([3, 100, 264]))
    for dtype in (torch.bfloat16, torch.float16, torch.float32, torch.float64):
        seed_generator(device)
        found = factors(path, (3, 100), function=function, dtype=dtype)
        torch.testing.assert_close(found.cpu(), (expected.double() / 0.75).to(dtype))


@on_each_device
@pytest.mark.parametrize("rate", [0.01, 0.1, 0.5, 0.9])
def test_the_rate_and_the_independence_of_the_elements(path, rate):
    def standardized():
        is_dropped = factors(path, (1024,), 256, rate, "rms_norm").eq(0).double()
        return (is_dropped - rate) / (rate * (1 - rate)) ** 0.5

    def assert_no_mean(values):
        assert values.mean().abs() < 4.5 * values.numel() ** -0.5

    first, second = standardized(), standardized()
    assert_no_mean(first)
    assert_no_mean(first * second)
    for lag in (1, 2, 8, 64, 128):
        assert_no_mean(first[lag:] * first[:-lag])
        assert_no_mean(first[:, lag:] * first[:, :-lag])
    for dimension in (0, 1):  # No row and no column has a rate of its own.
        sums = first.sum(dimension) * first.shape[dimension] ** -0.5
        assert 0.65 < sums.square().mean() < 1.4


def test_a_seed_has_64_random_bits():
    seeds = torch.cat([draw_seed(torch.device("cpu")) for _ in range(400)])
    shares = (seeds[:, None] >> torch.arange(64) & 1).double().mean(0)
    assert (shares - 0.5).abs().max() < 0.12


@on_each_device
def test_the_mask_follows_manual_seed(path):
    masks = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        masks.append(factors(path))
    assert torch.equal(masks[0], masks[1])
    assert not torch.equal(masks[1], masks[2])
    assert not torch.equal(masks[2], factors(path))


@on_each_device
def test_a_rate_of_zero_and_explain_draw_no_random_number(path):
    block = make_block("linear_norm", path.device)
    with OperatorCalls() as calls:
        assert factors(path, rate=0).eq(1).all()
        block.explain()
    assert "randint" not in calls.order


@pytest.mark.parametrize("path", PATHS)
def test_a_rate_of_one_leaves_the_residual(path):
    block = make_block("linear", path.device, ["residual"])
    _, upstream = block.upstream()
    block = block.changed(dropout=1)
    output, grad_x, grad_residual = block.step(path, upstream, ["x", "residual"])
    assert_equal([output, grad_residual], [block.call["residual"], upstream[0]])
    assert not grad_x.any()


@on_each_device
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("name", WITH_A_BRANCH)
def test_checkpointing_has_the_same_mask(path, name, reentrant):
    block = make_block(name, path.device, ["dropout", "residual"], n=32, is_autocast=True)
    _, upstream = block.upstream()
    expected = block.step(path, upstream)
    leaves = [block.call[each].requires_grad_() for each in block.tensors]
    seed_generator(leaves[0].device)
    with path.forced():
        results = checkpoint(
            lambda x: block.unseeded(block.call | {"x": x}), leaves[0], use_reentrant=reentrant
        )
        torch.autograd.backward(results, upstream)
    assert_equal([*results, *(leaf.grad for leaf in leaves)], expected)


@on_each_device
@pytest.mark.parametrize("name", ["linear", "linear_norm", "rms_norm"])
def test_only_the_seed_is_saved(path, name):
    def saved_by(features):
        block, saved = make_block(name, path.device, features), []
        _, upstream = block.upstream()
        with torch.autograd.graph.saved_tensors_hooks(
            lambda it: saved.append(it) or it, lambda it: it
        ):
            block.step(path, upstream)
        return sum(each.numel() * each.element_size() for each in saved)

    assert saved_by(["residual", "dropout"]) == saved_by(["residual"]) + 8


@pytest.mark.parametrize("path", [UNFUSED, FUSED])
@pytest.mark.parametrize("name", ["linear", "linear_norm"])
def test_each_replay_of_a_graph_has_a_new_mask_in_both_passes(path, name):
    x = torch.ones(256, 264, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    weight = torch.eye(264, device="cuda", dtype=torch.bfloat16)

    def step():
        if name == "linear":
            total = freenorm.linear(x, weight, dropout=0.5)
        else:
            total = freenorm.linear_norm(x, weight, norm="rms", dropout=0.5, return_sum=True)[1]
        return total.detach(), *torch.autograd.grad(total, x, torch.ones_like(total))

    graph, stream, masks = torch.cuda.CUDAGraph(), torch.cuda.Stream(), []
    stream.wait_stream(torch.cuda.current_stream())
    with path.forced():
        with torch.cuda.stream(stream):
            step()
        with torch.cuda.graph(graph, stream=stream):
            total, grad = step()
    for _ in range(2):
        graph.replay()
        assert torch.equal(total, grad)
        masks.append(total.eq(0))
    assert 0.45 < (masks[0] == masks[1]).double().mean() < 0.55


@on_each_device
def test_vmap_follows_its_randomness(path):
    batch = torch.ones(3, 20, 32, device=path.device, dtype=torch.bfloat16, requires_grad=True)

    def dropped(x):
        return freenorm.rms_norm(x, dropout=0.5, return_sum=True)[1]

    with path.forced():
        with pytest.raises(RuntimeError, match="randomness"):
            torch.vmap(dropped)(batch)
        for randomness in ("same", "different"):
            output = torch.vmap(dropped, randomness=randomness)(batch)
            assert torch.equal(output[0], output[2]) == (randomness == "same")
            assert_equal(torch.autograd.grad(output.sum(), batch)[0], output)


@pytest.mark.parametrize(
    ("path", "backend"),
    [
        pytest.param(*CPU.values, "aot_eager", id="cpu"),
        pytest.param(*OPERATORS.values, "aot_eager_decomp_partition", id="cpu_operators"),
        pytest.param(*PLANNED.values, "inductor", id="inductor", marks=pytest.mark.gpu),
    ],
)
def test_compiled_calls_have_masks_of_their_own_under_checkpointing_too(path, backend):
    x = torch.ones(100, 64, device=path.device, dtype=torch.bfloat16)
    weight = torch.eye(64, device=path.device, dtype=torch.bfloat16)

    def dropped(x):
        return freenorm.rms_norm(freenorm.linear(x, weight, dropout=0.5), eps=1e4)

    def three_calls(a, b):
        twice = [freenorm.linear(a, weight, dropout=0.5) for _ in range(2)]
        return *twice, checkpoint(dropped, b, use_reentrant=False)

    torch.compiler.reset()
    compiled, runs = torch.compile(three_calls, fullgraph=True, backend=backend), []
    with path.forced():
        for seed in (1, 1, 2):
            torch.manual_seed(seed)
            a, b = (x.clone().requires_grad_() for _ in range(2))
            first, second, third = compiled(a, b)
            (first + second + third).sum().backward()
            assert_equal(a.grad, first + second)
            assert torch.equal(b.grad.eq(0), third.eq(0))
            runs.append(torch.stack([first, second, third]).eq(0))
    assert torch.equal(runs[0], runs[1])
    for one, other in [(runs[0], runs[2]), (runs[0][0], runs[0][1]), (runs[0][1], runs[0][2])]:
        assert 0.45 < (one == other).double().mean() < 0.55
