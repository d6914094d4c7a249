"""Every kernel instance and schedule of norm_linear on Hopper."""

import pytest
import torch

import freenorm
from support.baselines import assert_accurate, exact, unfused
from support.calls import VECTORS, folded, make_pre_norm_call, run
from support.paths import TILES, Path, kernels_run

pytestmark = pytest.mark.hopper

VARIANTS = [
    {"options": ()},
    {"options": (*VECTORS, "transposed"), "activation": "gelu"},
    {"options": ("norm_weight",)},
    {"options": ("bias", "transposed")},
    {"options": VECTORS, "activation": "silu"},
]


@pytest.mark.parametrize("cluster_size", [1, 2])
@pytest.mark.parametrize("band_width", [1, 2, 5])
@pytest.mark.parametrize("tile", TILES, ids=str)
def test_each_cta_takes_many_tiles_of_several_weights(tile, band_width, cluster_size, norm, dtype):
    path = Path("lazy", tile, cluster_size, 2 * band_width, band_width)
    # Five columns of tiles. The thinnest tile is offered only for narrow outputs.
    widths = (40, 64, 8, 64, 56) if tile[0] == 256 else (3 * tile[1] - 24, 8, tile[1])
    # Depths that are shorter than the ring, divide it, and lap it; every edge is ragged.
    for k, variant in zip([120, 8, 200, 64, 1096], VARIANTS, strict=True):
        path.check(
            make_pre_norm_call(
                "cuda", 7 * tile[0] - 5, k, widths, norm=norm, dtype=dtype, **variant
            )
        )


@pytest.mark.parametrize("splits", range(1, 9))
@pytest.mark.parametrize("columns", [16, 48, 64, 80, 128])
def test_each_shape_of_the_decode_kernel(columns, splits, norm, dtype):
    path = Path("decode", (64, columns), splits)
    shapes = [(1, 4104), (17, 512), (64, 1096), (33, 456), (8, 2048)]
    for (m, k), variant in zip(shapes, VARIANTS, strict=True):
        if columns % 64 and "transposed" in variant["options"]:
            continue
        path.check(make_pre_norm_call("cuda", m, k, (600, 8), norm=norm, dtype=dtype, **variant))


@pytest.mark.parametrize("name", ["lazy", "decode"])
@pytest.mark.parametrize(("m", "k", "n"), [(3, 64, 128256), (64, 10240, 520), (5, 65544, 72)])
def test_very_wide_and_very_deep(name, m, k, n, norm):
    options = (*VECTORS, "transposed") if norm == "layer" else VECTORS
    Path(name).check(make_pre_norm_call("cuda", m, k, n, norm=norm, options=options))


def test_a_cluster_of_one_measures_a_deep_slice_in_a_graph():
    call = make_pre_norm_call("cuda", 5, 4096, norm="layer")
    graph = torch.cuda.CUDAGraph()
    with Path("decode", cluster_size=1).forced(), torch.cuda.graph(graph):
        results = run(call)
    graph.replay()
    assert_accurate(results, exact(call), unfused(call))


@pytest.mark.parametrize(
    ("m", "norm", "options", "once", "expected"),
    [
        (32768, "rms", ["bias"], False, ["gemm_kernel"]),
        (32768, "layer", [*VECTORS, "transposed"], False, ["fold_kernel", "gemm_kernel"]),
        (32768, "layer", VECTORS, True, ["gemm_kernel"]),
        (64, "rms", ["bias", "norm_weight", "transposed"], False, ["decode_kernel"]),
        (8, "layer", VECTORS, False, ["decode_kernel"]),
    ],
)
@Path("fused").forced()
def test_q_k_and_v_share_a_launch_and_the_normalized_x_is_never_written(
    m, norm, options, once, expected
):
    call = make_pre_norm_call(
        "cuda", m, 1024, (1024, 256, 256), norm=norm, options=options, activation="gelu"
    )
    ours = folded(call) if once else call
    assert freenorm.explain(freenorm.norm_linear, **ours).fused
    kernels = kernels_run(lambda: run(ours))
    assert [name in kernel for name, kernel in zip(expected, kernels, strict=True)] == [True] * len(
        expected
    )
    torch.cuda.reset_peak_memory_stats()
    results = run(ours)
    temporaries = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    # The scheduler has 32 bytes for itself and for each SM, and PyTorch rounds a block up.
    queues = 32 * (1 + torch.cuda.get_device_properties().multi_processor_count) + 511
    most = {"fold_kernel": 4 << 20, "gemm_kernel": queues}
    assert temporaries <= max(most.get(name, 0) for name in expected)
    assert_accurate(results, exact(call), unfused(call))


def test_explain_says_why_an_fp32_x_is_not_fused():
    call = make_pre_norm_call("cuda", 4096, norm="rms", dtype=torch.float32)
    with torch.autocast("cuda", torch.bfloat16):
        plan = freenorm.explain(freenorm.norm_linear, **call)
    assert not plan.fused
    assert plan.kernel.startswith("the streaming norm, then ")
    assert "normalized before it is rounded" in plan.reason


def test_the_decode_kernel_refuses_more_than_64_rows():
    with pytest.raises(RuntimeError, match="no kernel for this shape matches"):
        Path("decode").run(make_pre_norm_call("cuda", 65, norm="rms"))
