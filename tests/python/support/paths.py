"""Runs a call on a chosen path, and lets a CPU stand in for a GPU."""

from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import pytest
import torch

from freenorm._ops import library
from freenorm._plan import forced
from support.baselines import assert_accurate, exact, unfused
from support.calls import explain, run

TILES = [(128, 256), (128, 192), (128, 128), (256, 64), (64, 256), (64, 128), (64, 64)]
PING_PONG = (192, 128)


@dataclass(frozen=True)
class Path:
    """A forced path raises rather than fall back, so a result proves that its kernel ran."""

    name: str
    tile: tuple[int, int] = (0, 0)
    cluster_size: int = 0
    sm_count: int = 0
    band_width: int = 0
    split: bool = False

    @property
    def device(self):
        return "cpu" if self.name == "cpu" else "cuda"

    @property
    def uses_the_operators(self):
        return self.device == "cuda"

    def forced(self, backward=False):
        if self.name == "cpu":
            return nullcontext()
        return forced(
            self.name,
            tile=self.tile,
            cluster_size=self.cluster_size,
            sm_count=self.sm_count,
            band_width=self.band_width,
            split=self.split,
            backward=backward,
        )

    def run(self, call):
        if self.device == "cuda":
            assert explain(call).kernel != "PyTorch operators"
            poison_free_memory()
        with self.forced(backward="grad_output" in call):
            return run(call)

    def check(self, call):
        results = self.run(call)
        assert_accurate(results, exact(call), unfused(call))
        return results


class BothPasses(Path):
    """Forces the forward and the backward pass together."""

    @contextmanager
    def forced(self, backward=False):
        with super().forced(), super().forced(backward=True):
            yield


class CPUOperators(Path):
    """Takes the operators' CPU kernels, and so everything but the GPU's."""

    uses_the_operators = True

    @contextmanager
    def forced(self, backward=False):
        with pytest.MonkeyPatch.context() as monkeypatch:
            set_unsupported(monkeypatch, None)
            yield


class Streaming(Path):
    """The only GPU path of a norm with no GEMM."""

    def run(self, call):
        assert explain(call).kernel == "the streaming norm"
        return super().run(call)


def on_hopper(path, name):
    return pytest.param(path, id=name, marks=pytest.mark.hopper)


CPU = pytest.param(Path("cpu"), id="cpu")
UNFUSED = pytest.param(Path("unfused"), id="unfused", marks=pytest.mark.gpu)
# Each of these takes any N from 136 to 1024.
PATHS = [
    CPU,
    UNFUSED,
    on_hopper(Path("fused", (128, 256)), "wide_tile"),
    on_hopper(Path("cluster", (128, 128)), "cluster"),
    on_hopper(Path("global", (64, 64)), "global"),
]


PLAIN_GEMM = on_hopper(Path("unfused", (128, 128)), "plain_gemm")
DECODE = on_hopper(Path("decode"), "decode")
# Each of these takes any K and N that are multiples of 8, and up to 64 rows.
NO_NORM_PATHS = [CPU, UNFUSED, PLAIN_GEMM, DECODE]
PRE_NORM_PATHS = [
    CPU,
    UNFUSED,
    PLAIN_GEMM,
    on_hopper(Path("lazy", (128, 256)), "lazy"),
    on_hopper(Path("unfused", PING_PONG), "ping_pong"),
    DECODE,
]
PLANNED = pytest.param(Path("fastest"), id="planned", marks=pytest.mark.gpu)
FUSED = on_hopper(Path("fused"), "fused")
NORM_PATHS = [CPU, pytest.param(Streaming("fastest"), id="streaming", marks=pytest.mark.gpu)]
# Every operation on an `x` can train on each of these.
TRAINING_PATHS = [
    pytest.param(CPUOperators("cpu"), id="cpu_operators"),
    pytest.param(BothPasses("unfused"), id="both_unfused", marks=pytest.mark.gpu),
    on_hopper(BothPasses("fused"), "both_fused"),
]


def poison_free_memory():
    """Leaves NaNs in the blocks from which PyTorch will cut the next outputs and workspaces."""
    sizes = [1 << 25, *[1 << 19] * 8, *[1 << 14] * 8, *[1 << 9] * 8]
    blocks = [torch.full((size,), -1, dtype=torch.int8, device="cuda") for size in sizes]
    del blocks


def kernels_run(function):
    """The names of the GPU kernels that `function` launches."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        function()
        torch.cuda.synchronize()
    return [event.name for event in profile.events() if event.device_type.name == "CUDA"]


def most_peers():
    """The most CTAs in a peer group of several clusters, on this machine's GPU."""
    return torch.cuda.get_device_properties().multi_processor_count // 4


def why_no_kernels():
    """Why the kernels cannot run on this machine's GPU, or None."""
    return library.unsupported_reason(torch.empty(0, device="cuda"), torch.bfloat16)


def set_unsupported(monkeypatch, reason):
    """Sends every call to PyTorch's operators for this `reason`, or with None to our operators."""
    monkeypatch.setattr(library, "unsupported_reason", lambda x, dtype: reason)


def pretend_hopper(monkeypatch):
    """Sends what the kernels would take to the operator, which has a CPU kernel too."""
    set_unsupported(monkeypatch, None)
    monkeypatch.setattr(library, "is_hopper", lambda x: True)


@contextmanager
def as_hopper():
    with pytest.MonkeyPatch.context() as monkeypatch:
        pretend_hopper(monkeypatch)
        yield
