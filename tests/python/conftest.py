"""Skips what this machine cannot run, and offers each test every path."""

import pytest
import torch
from hypothesis import HealthCheck, settings

from freenorm._autograd import chain
from support.attention_loop import SEED
from support.operations import LINEAR, OPERATIONS
from support.paths import (
    CPU,
    PATHS,
    PLANNED,
    UNFUSED,
    pretend_hopper,
    why_no_kernels,
)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    add = parser.getgroup("freenorm").addoption
    add("--cases", type=int, default=90, help="how many random calls to check on each device")
    add("--case", type=int, action="append", help="the seed of one random call to check instead")
    add("--launches", type=int, default=2000, help="how many calls the stress test makes")


def pytest_generate_tests(metafunc):
    """A test with the mark `random_cases(share)` gets that share of the seeds."""
    if mark := metafunc.definition.get_closest_marker("random_cases"):
        option = metafunc.config.getoption
        metafunc.parametrize("seed", option("case") or range(round(option("cases") * mark.args[0])))


def pytest_runtest_setup(item):
    needs_hopper = item.get_closest_marker("hopper")
    if not needs_hopper and not item.get_closest_marker("gpu"):
        return
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if reason := why_no_kernels():
        pytest.skip(reason)
    if needs_hopper and torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("needs a Hopper GPU")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _leave_memory_to_other_workers():
    yield
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 2**31:
        torch.cuda.empty_cache()


@pytest.fixture
def known_seed(monkeypatch):
    """Every call's dropout draws the seed that the loop of attention assumes."""
    monkeypatch.setattr(chain, "draw_seed", lambda device: torch.tensor([SEED], device=device))


@pytest.fixture
def through_the_operators(monkeypatch):
    """The operators have CPU kernels, so their backward passes are tested without a GPU."""
    pretend_hopper(monkeypatch)


@pytest.fixture(params=PATHS)
def path(request):
    return request.param


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(params=[CPU, PLANNED, UNFUSED])
def planned_or_unfused(request):
    """A device, with both passes left to the planner or forced to be what other GPUs get."""
    path = request.param
    with path.forced(), path.forced(backward=True):
        yield path.device


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.hopper)])
def hopper(request, monkeypatch):
    """A device whose calls reach the operators: a Hopper GPU, or a CPU that stands in for one."""
    if request.param == "cpu":
        pretend_hopper(monkeypatch)
    return request.param


@pytest.fixture(params=LINEAR)
def operation(request):
    return OPERATIONS[request.param]


@pytest.fixture(params=["rms", "layer"])
def norm(request):
    return request.param


@pytest.fixture(params=[torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
def dtype(request):
    return request.param
