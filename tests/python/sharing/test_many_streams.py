"""Each family, and the widest peer groups, on 16 streams at once: no hang, and no changed bit."""

from dataclasses import replace

import pytest
import torch

from support.attention import LONG_KV, SHORT_KV, AttentionPath
from support.calls import explain
from support.families import (
    FAMILIES,
    FREE,
    FUSED,
    TILE,
    Step,
    each_family,
    jagged,
    regrouped,
    sm_count,
)
from support.operations import OPERATIONS
from support.paths import BothPasses, Path
from support.runtime import DELAY_CYCLES

pytestmark = pytest.mark.hopper

GLOBAL = "rows reduced through global memory"
SHORT_KV_HEADS = 16  # The short-KV kernels take no more.


def most_peers():
    return sm_count() // 4


def on_every_stream(step, streams):
    """The streams' work queues up, and then starts together."""
    torch.cuda._sleep(2 * DELAY_CYCLES)
    for stream in streams:
        stream.wait_stream(torch.cuda.current_stream())
    results = []
    for stream in streams:
        with torch.cuda.stream(stream):
            results.append(step())
    torch.cuda.synchronize()
    return results


def check_on_16_streams(step):
    streams = [torch.cuda.Stream(priority=-1 if index % 4 == 3 else 0) for index in range(16)]
    for _ in range(2):
        with step.with_other_values():
            on_every_stream(step, streams)
        step.assert_same(*on_every_stream(step, streams))


def check_a_wide_step(family):
    step = Step(family)
    step.assert_launches_its_kernels()
    check_on_16_streams(step)
    return step


def with_heads(name, tile, heads, keys):
    tokens, length = (140_000, 250) if tile == SHORT_KV else (70_000, 1000)
    return jagged(name, tile, tokens // heads, length=length, heads=heads, keys=keys)


@each_family
def test_each_family(name):
    check_on_16_streams(Step(FAMILIES[name].shrunk()))


@pytest.mark.parametrize("cluster_size", [1, 2], ids=["alone", "pairs"])
def test_the_widest_rows_that_fuse(cluster_size):
    n = most_peers() // cluster_size * TILE[1]
    step = check_a_wide_step(regrouped(Path("global", TILE, cluster_size), n).shrunk())
    assert GLOBAL in step.plan()
    OPERATIONS["linear_norm_linear"].check_step(BothPasses("global", TILE, cluster_size), step.call)


def test_the_widest_groups_and_clusters_at_every_priority():
    """Each launch overtakes those before it, and may leave them with an incomplete group."""
    groups = Step(regrouped(Path("global", TILE, 1), most_peers() * TILE[1]).shrunk())
    clusters = Step(regrouped(Path("cluster", (128, 128), 8), 8 * 128).shrunk())
    streams = [torch.cuda.Stream(priority=-(index // 4)) for index in range(16)]
    steps = [clusters if index % 4 == 3 else groups for index in range(16)]
    for delay in range(0, 80_000, 4_000):
        torch.cuda._sleep(2 * DELAY_CYCLES)
        results = []
        for index, (stream, step) in enumerate(zip(streams, steps, strict=True)):
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                torch.cuda._sleep(index * delay)
                results.append(step())
        torch.cuda.synchronize()
        for step, result in zip(steps, results, strict=True):
            step.assert_same(result)


def test_wider_rows_go_unfused():
    family = regrouped(FREE, most_peers() * TILE[1] + 8).shrunk()
    step = check_a_wide_step(replace(family, kernels=("streaming_norm", "streaming_backward")))
    assert not explain(step.call).fused
    with FUSED.forced(), pytest.raises(RuntimeError, match="asks for a fused kernel"):
        explain(step.call)
    OPERATIONS["linear_norm_linear"].check_step(FREE, step.call)


@pytest.mark.parametrize(("tile", "keys"), [(SHORT_KV, 128), (LONG_KV, 520)], ids=["short", "long"])
def test_the_most_heads_that_exchange_statistics(tile, keys):
    heads = min(most_peers(), SHORT_KV_HEADS) if tile == SHORT_KV else most_peers()
    step = check_a_wide_step(with_heads("global", tile, heads, keys))
    assert GLOBAL in step.plan()
    AttentionPath("global", tile).check_training(step.call)


@pytest.mark.parametrize("keys", [128, 520])
def test_more_heads_run_their_norms_as_separate_kernels(keys):
    step = check_a_wide_step(with_heads("fastest", LONG_KV, most_peers() + 1, keys).on(FREE))
    assert "long-KV attention" in step.plan()
    assert "rows reduced" not in step.plan()
    AttentionPath("fastest").check_training(step.call)
