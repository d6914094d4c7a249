"""Picks the ways to run a call that are worth timing.

A call has up to several hundred. They are ranked by the work of the busiest SM alone, so that a
mistake in the cost model does not keep the timings that would correct it from being taken.
"""

import random
from collections.abc import Callable, Iterator
from itertools import islice, product
from typing import NamedTuple

from calls import MOST_DECODED_ROWS, Call, Operation

from freenorm._plan import PATHS

# These are the tiles of src/gemm/tile_shape.h. The planner refuses those that a kernel lacks.
TILES = [(128, 256), (192, 128), (128, 192), (128, 128), (256, 64), (64, 256), (64, 128), (64, 64)]
BLOCK_K = 64
PORTABLE_CLUSTER_SIZE = 8  # The planner takes a wider cluster only on request.
QUOTAS = (6, 4, 3, 2, 1)  # How many ways are timed with the best tile, the second best, and so on.
QUOTAS_AFTER_A_NORM = (2, 1)
QUOTAS_BESIDE_DECODE = (1, 1)
DECODE_QUOTA = 14
MOST_WORK = 1.7  # A tile that takes this many times the work of the best one is left out.
JITTER = 1.1  # Ways whose work is within this factor are taken in a random order.


class Request(NamedTuple):
    """The fields of freenorm::PlanRequest."""

    path: int
    tile_rows: int = 0
    tile_columns: int = 0
    cluster_size: int = 0
    sm_count: int = 0
    band_width: int = 0


FASTEST, FUSED, CUBLAS = (Request(PATHS.index(path)) for path in ("fastest", "fused", "unfused"))

Ways = dict[Request, float]  # Each with the work of its busiest SM.
KernelOf = Callable[[Request], str | None]  # The plan in words, or None if the planner refuses.


def _ceil_div(number: int, divisor: int) -> int:
    return -(-number // divisor)


def _column_tiles(call: Call, columns: int) -> int:
    if call.operation != Operation.NORM_LINEAR:
        return _ceil_div(call.n, columns)
    if call.is_gated:
        return _ceil_div(call.n, columns // 2)
    return call.linears * _ceil_div(call.n, columns)


def _gemm_ways(call: Call, path: str, tile: tuple[int, int], sms: int) -> Ways:
    rows, columns = tile
    across = _column_tiles(call, columns)
    if call.normalizes_product():
        pairs = [("one_tile" if across == 1 else "global", size, across) for size in (1, 2)]
        grids = pairs + [("cluster", across, across)] * (across <= PORTABLE_CLUSTER_SIZE)
    else:
        widths = sorted({_ceil_div(across, passes) for passes in range(1, across + 1)})
        grids = [(path, size, width) for size, width in product((1, 2), widths)]
    ways = {}
    for name, cluster_size, width in grids:
        stack = 1 if name == "cluster" else cluster_size
        if height := sms // (width * stack) * stack:
            tiles = _ceil_div(call.m, rows * height) * _ceil_div(across, width)
            request = Request(PATHS.index(name), rows, columns, cluster_size, 0, width)
            ways[request] = float(tiles * (rows * columns + BLOCK_K * (rows + columns)))
    return ways


def _decode_ways(call: Call, sms: int) -> Ways:
    ways = {}
    for columns, splits in product(range(16, 129, 16), range(1, 9)):
        usable = sms if splits <= 2 else sms - sms // 11  # Wider clusters strand some SMs.
        waves = _ceil_div(_column_tiles(call, columns) * splits, usable)
        request = Request(PATHS.index("decode"), MOST_DECODED_ROWS, columns, splits)
        ways[request] = waves * (call.k / splits + 8 * BLOCK_K) * (columns + BLOCK_K)
    return ways


def _families(call: Call, sms: int) -> Iterator[tuple[list[Ways], tuple[int, ...]]]:
    """The ways on each path, grouped by their tile, and how many to time from each group."""

    def by_tile(path: str) -> list[Ways]:
        return [_gemm_ways(call, path, tile, sms) for tile in TILES]

    own_path = "lazy" if call.norm else "unfused"
    if call.operation != Operation.NORM_LINEAR:
        yield by_tile("one_tile"), QUOTAS
    elif call.m <= MOST_DECODED_ROWS:
        yield [_decode_ways(call, sms)], (DECODE_QUOTA,)
        yield by_tile(own_path), QUOTAS_BESIDE_DECODE
    else:
        yield by_tile(own_path), QUOTAS
        if call.norm:
            yield by_tile("unfused"), QUOTAS_AFTER_A_NORM


def shortlist(call: Call, sms: int, kernel_of: KernelOf) -> list[Request]:
    """cuBLASLt, the planner's own choices, and a sample of the ways that keep the SMs busiest."""
    draw = random.Random(str(call))
    planned = list(filter(None, map(kernel_of, (FASTEST, FUSED))))
    chosen = [CUBLAS, FASTEST]

    def sample(ways: Ways, count: int) -> list[Request]:
        ranked = sorted(ways, key=lambda request: ways[request] * draw.uniform(1, JITTER))
        return list(islice(filter(kernel_of, ranked), count))

    def is_planned(request: Request) -> bool:
        tile = f" {request.tile_rows}x{request.tile_columns} "
        return any(tile in kernel for kernel in planned) and kernel_of(request) in planned

    for groups, quotas in _families(call, sms):
        possible = [ways for ways in groups if any(map(kernel_of, ways))]
        possible.sort(key=lambda ways: min(ways.values()))
        for ways, quota in zip(possible, quotas, strict=False):
            if min(ways.values()) <= MOST_WORK * min(possible[0].values()):
                chosen += sample(ways, quota)
        # Bands of several widths may have the same words.
        for ways in possible:
            chosen += sample({each: ways[each] for each in ways if is_planned(each)}, 2)
    return list(dict.fromkeys(chosen))
