"""Every kernel instance, row exchange and schedule of the Hopper GEMM."""

import pytest
import torch

import freenorm
from support import EVERYTHING, TILES, Path, assert_accurate, exact, kernels_run, make_call, unfused

pytestmark = pytest.mark.hopper

# Each way for a row to meet: the path, the tiles across a row, and the cluster's size.
ARRANGEMENTS = [
    ("one_tile", 1, 1),
    ("one_tile", 1, 2),
    ("cluster", 2, 2),
    ("cluster", 3, 3),
    ("cluster", 8, 8),
    ("cluster", 11, 11),
    ("cluster", 16, 16),
    ("global", 2, 1),
    ("global", 3, 2),
    ("global", 11, 2),
]
VARIANTS = [
    {"options": ()},
    {"options": (*EVERYTHING, "transposed")},
    {"options": EVERYTHING, "fp32": ["residual"]},
    {"options": ("return_sum",)},
    {"options": ("residual", "transposed")},
]
CASES = [(tile, way) for tile in TILES for way in ARRANGEMENTS if tile[0] < 256 or way[1] == 1]


@pytest.mark.parametrize(("tile", "arrangement"), CASES, ids=str)
def test_each_cta_takes_many_tiles(tile, arrangement, norm, dtype):
    name, column_tiles, cluster_size = arrangement
    path = Path(name, tile, cluster_size, sm_count=2 * column_tiles)
    # Depths that are shorter than the ring, divide it, and lap it; every edge is ragged.
    for k, variant in zip([120, 8, 200, 64, 1096], VARIANTS, strict=True):
        m, n = 11 * tile[0] - 5, column_tiles * tile[1] - 24
        path.check(make_call("cuda", m, k, n, norm=norm, dtype=dtype, **variant))


@pytest.mark.parametrize("k", [64, 128, 192, 256, 320])
@pytest.mark.parametrize("tile", TILES, ids=str)
def test_weights_that_stay_in_shared_memory(tile, k):
    for cluster_size in (1, 2):
        path = Path("one_tile", tile, cluster_size, sm_count=2)
        path.check(make_call("cuda", 30 * tile[0], k, tile[1], norm="layer"))


@pytest.mark.parametrize("name", ["cluster", "global"])
@pytest.mark.parametrize("k", [64, 256, 448, 512, 1024])
def test_many_tiles_with_no_residual_in_the_ring(name, k, norm):
    path = Path(name, (128, 256), sm_count=12)
    path.check(make_call("cuda", 3000, k, 768, norm=norm, options=["bias", "norm_weight"]))


@pytest.mark.parametrize("name", ["cluster", "global"])
@pytest.mark.parametrize("n", [768, 1280, 1800])
@pytest.mark.parametrize("m", [1, 129, 385])
def test_uneven_clusters(name, m, n, norm):
    Path(name).check(make_call("cuda", m, 256, n, norm=norm, options=EVERYTHING))


@pytest.mark.parametrize("n", [2056, 3584, 4104, 8192, 16384, 16392])
def test_wide_rows_on_the_whole_gpu(n, norm):
    Path("global").check(make_call("cuda", 1000, 264, n, norm=norm, options=EVERYTHING))


@pytest.mark.parametrize("sm_count", [8, 9, 78])
@pytest.mark.parametrize("n", [64, 768, 2048, 4096])
def test_small_gpus(sm_count, n, norm):
    Path("fastest", sm_count=sm_count).check(make_call("cuda", 3000, 256, n, norm=norm))


@pytest.mark.parametrize(("name", "n"), [("one_tile", 256), ("cluster", 512), ("global", 2048)])
def test_one_kernel_runs_and_only_results_are_allocated(name, n):
    call = make_call("cuda", 16384, 256, n, norm="layer", options=(*EVERYTHING, "transposed"))
    with Path(name).forced():
        (kernel,) = kernels_run(lambda: freenorm.linear_norm(**call))
        torch.cuda.reset_peak_memory_stats()
        results = freenorm.linear_norm(**call)
    assert "gemm_kernel" in kernel
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 1 << 20
    assert_accurate(results, exact(call), unfused(call))


def test_a_refused_launch_falls_back():
    call = make_call("cuda", 16384, 512, 4096, norm="layer")
    path = Path("fastest", (128, 256), cluster_size=1, sm_count=512)
    with path.forced():
        assert freenorm.explain(freenorm.linear_norm, **call).fused
        assert "streaming_norm" in kernels_run(lambda: freenorm.linear_norm(**call))[-1]
    path.check(call)


def test_an_impossible_request_raises():
    with pytest.raises(RuntimeError, match="no kernel for this shape matches"):
        Path("one_tile").run(make_call("cuda", n=512, norm="rms"))
