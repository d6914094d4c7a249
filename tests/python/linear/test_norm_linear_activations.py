"""Rows like those of trained transformers: massive channels, and large means."""

from pathlib import Path as FilePath

import pytest
import torch

from support.baselines import assert_accurate, exact, unfused
from support.calls import VECTORS, folded, make_pre_norm_call, map_tensors
from support.gradients import assert_equal, exact_gradients, gradients
from support.mlp import HIDDEN
from support.paths import PRE_NORM_PATHS, TILES, Path

each_path = pytest.mark.parametrize("path", PRE_NORM_PATHS)
GPT2 = FilePath(__file__).parents[1] / "fixtures" / "gpt2_activations.pt"


def layer_call(path, dtype, k=1024, options=VECTORS, m=64, n=256):
    return make_pre_norm_call(path.device, m, k, n, norm="layer", dtype=dtype, options=options)


def check_with_and_without_a_fold(path, call):
    for each in (call, folded(call)):
        assert_accurate(path.run(each), exact(call), unfused(call))


@each_path
@pytest.mark.parametrize("massive", [[30000, -30000], [30000, 3000]], ids=str)
@pytest.mark.parametrize("weight_mean", [0, 0.05])
def test_massive_channels_that_the_gain_mutes(path, dtype, massive, weight_mean):
    call = layer_call(path, dtype, options=["norm_weight"])
    call["x"][:, [5, 77]] = torch.tensor(massive).to(call["x"])
    call["norm_weight"][[5, 77]] = 0.001
    call["weight"] += weight_mean
    check_with_and_without_a_fold(path, call)


@each_path
@pytest.mark.parametrize("k", [72, 1000, 8192])
@pytest.mark.parametrize("weights", ["plain", "with_a_mean", "summing_to_zero"])
@pytest.mark.parametrize("mean", [1, 4, 16, 60, 250, 1000, -4000])
def test_any_mean(path, dtype, k, weights, mean):
    call = layer_call(path, dtype, k, options=(), n=64)
    call["x"] += mean
    call["x"][:, 3] += mean / 64  # Keeps a row from rounding to a constant.
    if weights == "with_a_mean":
        call["weight"] += 0.05
    elif weights == "summing_to_zero":
        call["weight"][:, k // 2 :] = -call["weight"][:, : k // 2]
    check_with_and_without_a_fold(path, call)


def with_some_large_means(call):
    """Returns the rows that were left as they were."""
    is_moved = torch.rand(len(call["x"]), device=call["x"].device) < 0.3
    call["x"][is_moved] += 250
    return ~is_moved


@pytest.mark.hopper
@pytest.mark.parametrize("tile", TILES, ids=str)
@pytest.mark.parametrize("options", [(), (*VECTORS, "transposed")], ids=["plain", "transposed"])
def test_each_tile_multiplies_only_the_rows_with_a_large_mean_again(tile, dtype, options):
    path = Path("lazy", tile, sm_count=6)
    widths = (2 * tile[1] + 8, 72) if tile[1] > 64 else (40, 64)
    call = layer_call(path, dtype, 2056, options, 5 * tile[0] + 3, widths)
    ordinary = path.run(call)
    is_ordinary = with_some_large_means(call)
    results = path.check(call)
    assert_equal([each[is_ordinary] for each in results], [each[is_ordinary] for each in ordinary])


@pytest.mark.hopper
@pytest.mark.parametrize("tile", [(128, 256), (128, 128), (64, 256), (64, 128)], ids=str)
def test_a_gate_with_large_means(tile, dtype):
    settings = {"norm": "layer", "gated": True, "activation": "silu", "options": VECTORS}
    call = HIDDEN.make("cuda", 300, 2056, 392, dtype=dtype, **settings)
    with_some_large_means(call)
    HIDDEN.check(Path("lazy", tile), call)


def rounding_before_the_gain(call):
    """PyTorch as in Llama's norm, or in autograd's backward pass."""
    bare = {"x": call["x"], "norm": call["norm"]}
    normed = unfused(bare)[0].float() * call["norm_weight"] + call["norm_bias"]
    return (torch.nn.functional.linear(normed.to(call["x"].dtype), call["weight"]),)


def with_a_cancelling_bias(path, dtype, m):
    call = layer_call(path, dtype, options=["norm_weight", "norm_bias"], m=m)
    call["x"][:, 5] = 3000
    call["norm_weight"][5], call["norm_bias"][5] = 1.1, -35
    return call


@each_path
def test_a_bias_that_cancels_a_massive_channel(path, dtype):
    check_with_and_without_a_fold(path, with_a_cancelling_bias(path, dtype, 64))


@pytest.mark.usefixtures("through_the_operators")
@pytest.mark.parametrize("m", [64, 1024], ids=["few_rows", "regrouped"])
def test_gradients_where_a_bias_cancels_a_massive_channel(device, dtype, m):
    path = Path("cpu" if device == "cpu" else "fastest")
    call = with_a_cancelling_bias(path, dtype, m)
    upstream = [torch.randn(m, 256, device=device).to(dtype)]
    for grad, usual, truth in zip(
        gradients(path.run, call, upstream),
        gradients(rounding_before_the_gain, call, upstream),
        exact_gradients(call, upstream),
        strict=True,
    ):
        assert (grad - truth).norm() <= 2 * (usual - truth).norm()


@each_path
def test_the_activations_of_gpt2(path, dtype):
    """scripts/record_activations.py made them."""
    layers = torch.load(GPT2)
    assert (
        max(layer["x"].abs().max() / layer["x"].abs().median() for layer in layers.values()) > 1e3
    )
    for layer in layers.values():
        call = map_tensors(lambda tensor: tensor.to(path.device, dtype), layer)
        check_with_and_without_a_fold(path, call | {"norm": "layer", "activation": None})
