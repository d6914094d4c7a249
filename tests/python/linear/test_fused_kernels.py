"""Every kernel instance, row exchange and schedule of the GEMMs whose epilogues reduce rows."""

import pytest
import torch

from support.baselines import assert_accurate, exact, unfused
from support.calls import EVERYTHING, explain, make_call, run
from support.gradients import check_gradients
from support.linear_calls import BACKWARD_OPTIONS, make_backward_call
from support.paths import TILES, Path, kernels_run, most_peers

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
BACKWARD_VARIANTS = [
    {"options": ()},
    {"options": (*BACKWARD_OPTIONS, "transposed")},
    {"options": BACKWARD_OPTIONS, "fp32": ["grad_sum", "norm_weight"]},
    {"options": ("norm_weight",)},
    {"options": ("grad_sum", "transposed")},
]
CASES = [(tile, way) for tile in TILES for way in ARRANGEMENTS if tile[0] < 256 or way[1] == 1]

both_directions = pytest.mark.parametrize("backward", [False, True], ids=["forward", "backward"])


def make(backward, *shape, everything=False, **settings):
    if everything:
        settings["options"] = BACKWARD_OPTIONS if backward else EVERYTHING
    return (make_backward_call if backward else make_call)("cuda", *shape, **settings)


def with_many_ragged_tiles(tile, arrangement):
    """The path, M and N."""
    name, column_tiles, cluster_size = arrangement
    path = Path(name, tile, cluster_size, sm_count=2 * column_tiles)
    return path, 11 * tile[0] - 5, column_tiles * tile[1] - 24


def check_with_what_fits(path, call):
    if "grad_output" in call and (path.name, path.tile) == ("cluster", (128, 256)):
        call.pop("norm_weight", None)  # Shared memory has no room for it.
    path.check(call)


@both_directions
@pytest.mark.parametrize(("tile", "arrangement"), CASES, ids=str)
def test_each_cta_takes_many_tiles(tile, arrangement, norm, dtype, backward):
    path, m, n = with_many_ragged_tiles(tile, arrangement)
    # Depths that are shorter than the ring, divide it, and lap it; every edge is ragged.
    depths = [120, 8, 200, 64, 1096]
    for k, variant in zip(depths, BACKWARD_VARIANTS if backward else VARIANTS, strict=True):
        check_with_what_fits(path, make(backward, m, k, n, norm=norm, dtype=dtype, **variant))


@pytest.mark.parametrize(("tile", "arrangement"), [c for c in CASES if c[1][1] in (1, 3)], ids=str)
def test_each_tile_saves_the_normalized_rows_for_backward(tile, arrangement, norm):
    path, m, n = with_many_ragged_tiles(tile, arrangement)
    dtypes = [torch.bfloat16, torch.float16]
    for k, dtype, variant in zip(
        [120, 72, 200], [*dtypes, dtypes[norm == "rms"]], VARIANTS[:3], strict=True
    ):
        with path.forced():
            check_gradients(run, make_call("cuda", m, k, n, norm=norm, dtype=dtype, **variant))


@both_directions
@pytest.mark.parametrize("k", [64, 128, 192, 256, 320])
@pytest.mark.parametrize("tile", TILES, ids=str)
def test_weights_that_stay_in_shared_memory(tile, k, backward):
    for cluster_size in (1, 2):
        path = Path("one_tile", tile, cluster_size, sm_count=2)
        path.check(make(backward, 30 * tile[0], k, tile[1], norm="layer"))


@both_directions
@pytest.mark.parametrize("name", ["cluster", "global"])
@pytest.mark.parametrize("k", [64, 256, 448, 512, 1024])
def test_many_tiles_with_no_residual_in_the_ring(name, k, norm, backward):
    options = ["norm_weight"] if backward else ["bias", "norm_weight"]
    call = make(backward, 3000, k, 768, norm=norm, options=options)
    check_with_what_fits(Path(name, (128, 256), sm_count=12), call)


@both_directions
@pytest.mark.parametrize("name", ["cluster", "global"])
@pytest.mark.parametrize("n", [768, 1280, 1800])
@pytest.mark.parametrize("m", [1, 129, 385])
def test_uneven_clusters_on_each_transport(name, m, n, norm, backward):
    Path(name).check(make(backward, m, 256, n, norm=norm, everything=True))


@both_directions
@pytest.mark.parametrize("n", [2056, 3584, 4104, 8192, 8200, 8448, 8456, 16384, 16392])
def test_wide_rows_on_the_whole_gpu(n, norm, backward):
    call = make(backward, 1000, 264, n, norm=norm, everything=True)
    if n <= 256 * most_peers():
        Path("global").check(call)
        return
    with pytest.raises(RuntimeError, match="a row needs more than a quarter of the SMs"):
        Path("global").run(call)
    assert "a row needs more than a quarter of the SMs" in explain(call).reason
    Path("fastest").check(call)


@both_directions
@pytest.mark.parametrize(("name", "n"), [("one_tile", 256), ("cluster", 512), ("global", 2048)])
def test_one_kernel_runs_and_only_results_are_allocated(name, n, backward):
    options = BACKWARD_OPTIONS if backward else (*EVERYTHING, "transposed")
    call = make(backward, 16384, 256, n, norm="layer", options=options)
    with Path(name).forced(backward):
        (kernel,) = kernels_run(lambda: run(call))
        torch.cuda.reset_peak_memory_stats()
        results = run(call)
    assert "gemm_kernel" in kernel
    assert ("NormBackward" in kernel) == backward
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 1 << 20
    assert_accurate(results, exact(call), unfused(call))


@both_directions
def test_a_grid_of_more_ctas_than_sms_finishes(backward):
    call = make(backward, 16384, 512, 4096, norm="layer")
    path = Path("global", (128, 256), cluster_size=1, sm_count=512)
    with path.forced(backward):
        assert "512 CTAs" in explain(call).kernel
        (kernel,) = kernels_run(lambda: run(call))
    assert "gemm_kernel" in kernel
    path.check(call)


@both_directions
def test_one_tile_refuses_a_wider_row(backward):
    with pytest.raises(RuntimeError, match="no kernel for this shape matches"):
        Path("one_tile").run(make(backward, 128, 256, 512, norm="rms"))
