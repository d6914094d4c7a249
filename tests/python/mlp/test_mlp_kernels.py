"""Every kernel instance and path of the operators that an MLP is made of."""

from functools import partial

import pytest
import torch

from support.baselines import ACTIVATIONS
from support.calls import VECTORS, map_tensors, without
from support.gradients import assert_equal
from support.mlp import BACKWARD, BACKWARD_PATHS, DOWN, HIDDEN, plain_and_gated, request_of
from support.paths import (
    CPU,
    PING_PONG,
    PLANNED,
    PRE_NORM_PATHS,
    TILES,
    UNFUSED,
    Path,
    kernels_run,
    on_hopper,
)
from support.runtime import assert_repeats_beside_a_busy_stream

GATE_TILES = [(128, 256), (128, 128), (64, 256), (64, 128)]
# Shorter than the ring, a multiple of it, and many laps of it.
DEPTHS = [120, 8, 200, 64, 2048]
PLAIN_PATHS = [CPU, UNFUSED, on_hopper(Path("unfused", (128, 128)), "plain_gemm")]

both_clusters = pytest.mark.parametrize("cluster_size", [1, 2])


def ragged(tile):
    """Seven rows of tiles and three columns, or with a gate up to six."""
    return 7 * tile[0] - 5, 3 * tile[1] - 24


def on_few_sms(name, tile, cluster_size, index):
    """Each CTA takes many tiles. Every other case has the narrowest band."""
    return Path(name, tile, cluster_size, sm_count=6, band_width=index % 2)


HIDDEN_VARIANTS = [
    {"options": (), "activation": "silu", "keeps": False},
    {"options": (*VECTORS, "transposed"), "activation": "gelu"},
    {"options": ("norm_weight", "zero_centered"), "activation": "relu"},
    {"options": ("bias", "transposed"), "activation": None, "keeps": False},
    {"options": VECTORS, "fp32": VECTORS, "activation": "silu"},
]


@pytest.mark.hopper
@plain_and_gated
@both_clusters
@pytest.mark.parametrize("tile", [*GATE_TILES, PING_PONG], ids=str)
@pytest.mark.parametrize("norms", [(None,), ("rms", "layer")], ids=["no_norm", "norm"])
def test_each_tile_of_hidden(norms, tile, cluster_size, gated, dtype):
    m, n = ragged(tile)
    for norm in norms:
        for index, (k, variant) in enumerate(zip(DEPTHS, HIDDEN_VARIANTS, strict=True)):
            call = HIDDEN.make("cuda", m, k, n, norm=norm, gated=gated, dtype=dtype, **variant)
            name = "lazy" if norm and tile != PING_PONG else "unfused"
            HIDDEN.check(on_few_sms(name, tile, cluster_size, index), call)


@pytest.mark.hopper
@both_clusters
@pytest.mark.parametrize("k", [320, 384, 640], ids=["one_lap", "a_lap_and_a_stage", "two_laps"])
@pytest.mark.parametrize("tiles", [1, 2, 3, 19])
def test_ping_pong_takes_any_number_of_tiles_at_the_depth_of_its_pipeline(tiles, k, cluster_size):
    path = Path("unfused", PING_PONG, cluster_size, sm_count=cluster_size)
    settings = {"norm": "layer", "activation": "gelu", "options": VECTORS}
    HIDDEN.check(path, HIDDEN.make("cuda", 250, k, 128 * tiles, **settings))
    HIDDEN.check(path, HIDDEN.make("cuda", 192 * cluster_size * tiles, k, 128, **settings))


DOWN_VARIANTS = [
    {},
    {"options": ("bias", "transposed")},
    {"fp32": ["residual"]},
    {"options": ("bias", "transposed"), "fp32": ["bias", "residual"]},
    {"options": ("bias",)},
]


@pytest.mark.hopper
@both_clusters
@pytest.mark.parametrize("tile", TILES, ids=str)
def test_each_tile_of_linear_adds_a_residual(tile, cluster_size, dtype):
    m, n = ragged(tile)
    n = 56 if tile[0] == 256 else n  # The thinnest tile is offered only for narrow outputs.
    for index, (k, variant) in enumerate(zip(DEPTHS, DOWN_VARIANTS, strict=True)):
        call = DOWN.make("cuda", m, k, n, dtype=dtype, **variant)
        DOWN.check(on_few_sms("unfused", tile, cluster_size, index), call)


@pytest.mark.hopper
@pytest.mark.parametrize("splits", [1, 3, 8])
@pytest.mark.parametrize("columns", [32, 64, 96, 128])
def test_each_shape_of_the_decode_kernel_gates_and_adds_a_residual(columns, splits, dtype):
    path = Path("decode", (64, columns), splits)
    shapes = [(1, 4104), (17, 512), (64, 1096), (33, 456), (8, 2048)]
    for (m, k), hidden, down in zip(shapes, HIDDEN_VARIANTS, DOWN_VARIANTS, strict=True):
        if columns == 128 or "transposed" not in hidden["options"]:
            for norm in (None, "rms", "layer"):
                call = HIDDEN.make("cuda", m, k, 328, norm=norm, gated=True, dtype=dtype, **hidden)
                HIDDEN.check(path, call)
        if columns % 64 == 0 or "transposed" not in down.get("options", ()):
            DOWN.check(path, DOWN.make("cuda", m, k, 328, dtype=dtype, **down))


@pytest.mark.hopper
def test_a_decoded_gate_and_a_decoded_residual_are_one_kernel_each():
    hidden = HIDDEN.make("cuda", 16, 1024, 2048, norm="rms", gated=True, activation="silu")
    for subject, call in ((HIDDEN, hidden), (DOWN, DOWN.make("cuda", 16, 2048, 1024))):
        arguments = subject.arguments(call, request_of(Path("decode")))
        (kernel,) = kernels_run(partial(subject.launch, arguments))
        assert "decode_kernel" in kernel


BACKWARD_VARIANTS = [
    {"activation": "silu", "sums": False},
    {"activation": "gelu", "options": ["transposed"]},
    {"activation": "relu"},
    {"activation": "gelu_tanh", "options": ["transposed"], "sums": False},
    {"activation": "silu"},
]


@pytest.mark.hopper
@plain_and_gated
@both_clusters
@pytest.mark.parametrize("tile", GATE_TILES, ids=str)
def test_each_tile_of_the_backward_pass(tile, cluster_size, gated, dtype):
    m, n = ragged(tile)
    for index, (k, variant) in enumerate(zip(DEPTHS, BACKWARD_VARIANTS, strict=True)):
        call = BACKWARD.make("cuda", m, k, n, gated=gated, dtype=dtype, **variant)
        BACKWARD.check(on_few_sms("fused", tile, cluster_size, index), call)


@plain_and_gated
@pytest.mark.parametrize("path", PRE_NORM_PATHS)
def test_each_path_of_hidden_with_few_rows(path, gated, norm):
    for m, k, variant in zip([1, 17, 64, 33, 8], DEPTHS, HIDDEN_VARIANTS, strict=True):
        HIDDEN.check(path, HIDDEN.make(path.device, m, k, 600, norm=norm, gated=gated, **variant))


@pytest.mark.gpu
@pytest.mark.parametrize("keeps", [False, True])
def test_an_unfused_gate_takes_the_rows_in_slabs(keeps):
    """The normalized rows alone are more than one slab's 256 MiB, and the last slab is shorter."""
    settings = {"norm": "rms", "gated": True, "activation": "silu", "keeps": keeps}
    HIDDEN.check(Path("unfused"), HIDDEN.make("cuda", 300_001, 512, 72, **settings))


@pytest.mark.parametrize("path", PRE_NORM_PATHS)
@pytest.mark.parametrize("absent", ["up_bias", "gate_bias"])
def test_each_path_of_hidden_takes_a_projection_without_its_bias(path, absent):
    for options in (["bias"], VECTORS):
        settings = {"norm": "rms", "gated": True, "activation": "silu", "options": options}
        HIDDEN.check(path, without(HIDDEN.make(path.device, 61, 72, 200, **settings), absent))


def each_subject(device, m, k, n):
    for gated in (False, True):
        mlp = {"gated": gated, "activation": "silu"}
        for norm in (None, "layer"):
            yield HIDDEN, HIDDEN.make(device, m, k, n, norm=norm, options=VECTORS, **mlp)
        yield BACKWARD, BACKWARD.make(device, m, k, n, **mlp)
    for fp32 in ((), ("residual",)):
        yield DOWN, DOWN.make(device, m, k, n, options=["bias"], fp32=fp32)


@pytest.mark.parametrize("path", [CPU, UNFUSED, PLANNED])
@pytest.mark.parametrize(
    "shape", [(130, 72, 257), (130, 7, 72), (1, 72, 264), (0, 72, 264)], ids=str
)
def test_odd_and_empty_shapes(path, shape):
    for subject, call in each_subject(path.device, *shape):
        subject.check(path, call)


@pytest.mark.parametrize("path", PLAIN_PATHS)
def test_a_nan_stays_in_its_row(path):
    for subject, call in each_subject(path.device, 200, 72, 264):
        call["x"][77, 5] = call.get("residual", call["x"])[131, 9] = torch.nan
        own_path = Path("fused") if subject is BACKWARD and any(path.tile) else path
        for result in subject.run(own_path, call | {"sums": False}):
            assert (~result.isfinite()).any(dim=1).nonzero().flatten().tolist() == [77, 131]


@pytest.mark.parametrize("path", PLAIN_PATHS)
def test_the_residual_is_added_before_the_only_rounding(path):
    call = DOWN.make(path.device, 130, 8, 72, fp32=["residual"])
    call["x"].fill_(1)
    call["down_weight"].zero_()[:, :2] = torch.tensor([1, 2**-10])
    call["residual"].fill_(2**-9 - 1)
    assert (DOWN.run(path, call)[0] == 2**-9 + 2**-10).all()


def the_real_line(device, dtype):
    """Every finite value of the dtype but those that are subnormal in fp32, as a matrix."""
    values = torch.arange(-(2**15), 2**15, device=device).to(torch.int16).view(dtype)
    is_normal = values.isfinite() & (values.float().abs() >= torch.finfo(torch.float32).tiny)
    return values.where(is_normal, 0).view(256, 256)


def assert_agrees_with_pytorch(subject, path, call, atol):
    """Within a unit in the last place, wherever PyTorch does not overflow in fp32 or rounding."""
    single, double = (
        subject.unfused(map_tensors(cast, call))
        for cast in (torch.Tensor.float, torch.Tensor.double)
    )
    for result, rough, truth in zip(subject.run(path, call), single, double, strict=True):
        fits = rough.to(result.dtype).isfinite()
        rtol = torch.finfo(result.dtype).eps
        torch.testing.assert_close(result[fits].double(), truth[fits], rtol=rtol, atol=atol)


@pytest.mark.parametrize("path", PLAIN_PATHS)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_activation_over_the_real_line(path, activation, dtype):
    x = the_real_line(path.device, dtype)
    identity = torch.eye(256).to(x)
    call = {"x": x, "norm": None, "activation": activation, "keeps": False}
    gate = {"gate_weight": identity, "up_weight": 0 * identity, "up_bias": x.new_ones(256)}
    for linears in ({"up_weight": identity}, gate):
        assert_agrees_with_pytorch(HIDDEN, path, call | linears, atol=1e-5)


def with_unit_gradients(device, m, n, **settings):
    """A call whose GEMM gives ones."""
    call = BACKWARD.make(device, m, 8, n, **settings)
    call["x"].fill_(1)
    call["weight"].fill_(1 / 8)
    return call


@pytest.mark.parametrize("path", BACKWARD_PATHS)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_derivative_over_the_real_line(path, activation, dtype):
    line = the_real_line(path.device, dtype)
    settings = {"gated": False, "activation": activation, "sums": False, "dtype": dtype}
    call = with_unit_gradients(path.device, 256, 256, **settings)
    gated = {"up": torch.ones_like(line), "gate": line}
    for operands in [gated, {"up": line}] if activation else [gated]:
        assert_agrees_with_pytorch(BACKWARD, path, call | operands, torch.finfo(dtype).eps / 2)


@plain_and_gated
@pytest.mark.parametrize("path", BACKWARD_PATHS)
def test_a_preactivation_that_overflowed_fp16_downwards_has_no_gradient(path, gated):
    for activation in ("relu", "relu2", "gelu", "gelu_tanh", "silu", "hardswish"):
        settings = {"gated": gated, "activation": activation, "dtype": torch.float16}
        call = BACKWARD.make(path.device, 70, 8, 72, **settings)
        call["gate" if gated else "up"].fill_(-torch.inf)
        assert all((result == 0).all() for result in BACKWARD.run(path, call)), activation


@plain_and_gated
@pytest.mark.parametrize("path", BACKWARD_PATHS)
@pytest.mark.parametrize("m", [0, 4096, 4099, 40003])
def test_column_sums_count_each_row_once_in_fp32(path, gated, m):
    call = with_unit_gradients(path.device, m, 328, gated=gated, activation="relu")
    call |= {name: torch.ones_like(call[name]) for name in ("up", "gate") if name in call}
    sums = BACKWARD.run(path, call)[1 + gated :]
    assert_equal(sums, [torch.full((328,), float(m), device=path.device)] * (1 + gated))


@pytest.mark.parametrize("path", BACKWARD_PATHS[1:])
def test_column_sums_have_the_same_bits_on_every_run(path):
    call = BACKWARD.make("cuda", 20000, 64, 776, gated=True, activation="silu")
    expected = BACKWARD.check(path, call)
    arguments = BACKWARD.arguments(call, request_of(path))
    repeated = assert_repeats_beside_a_busy_stream(lambda: BACKWARD.launch(arguments))
    assert_equal(list(repeated), expected)


@pytest.mark.hopper
@pytest.mark.parametrize("path", [Path("lazy"), Path("fused", (128, 192))], ids=str)
def test_the_backward_pass_refuses_a_request_that_it_cannot_meet(path):
    call = BACKWARD.make("cuda", 300, 64, 384, gated=True, activation="silu")
    with pytest.raises((RuntimeError, ValueError), match="request"):
        BACKWARD.run(path, call)
