"""Each family on a stream that has only some of the SMs, eagerly and from a CUDA graph."""

from functools import cache

import pytest
import torch

from support.families import FAMILIES, FREE, FUSED, Step, assert_replays_give, each_family
from support.paths import Path

pytestmark = [pytest.mark.hopper, pytest.mark.parametrize("sms", [16, 64])]


@cache
def context_and_stream(sms):
    """The context lives as long as the process, as PyTorch keeps the handles of its streams."""
    green_contexts = pytest.importorskip("torch.cuda.green_contexts")
    if not hasattr(green_contexts.GreenContext, "Stream"):
        pytest.skip("needs PyTorch 2.11 or later")
    torch.cuda.synchronize()  # Makes the primary context current.
    device = torch.cuda.current_device()
    context = green_contexts.GreenContext.create(num_sms=sms, device_id=device)
    return context, context.Stream()


def step_for(name, sms):
    """In 16 SMs the planner is free. In 64, a norm must still fuse, or the call raises."""
    family = FAMILIES[name]
    if sms == 16:
        return Step(family.on(FREE))
    if family.path.name in ("fastest", "unfused"):  # There is no norm to fuse with a product.
        return Step(family)
    return Step(family.on(Path("global") if family.path.name == "global" else FUSED))


@each_family
def test_a_step_runs_eagerly_and_from_a_graph(name, sms):
    _, stream = context_and_stream(sms)
    step = step_for(name, sms)
    torch.cuda.empty_cache()
    with torch.cuda.stream(stream):
        assert step.planned_ctas() <= sms
        with step.with_other_values():
            step()
        eager = step()
        step.assert_close(eager)
        assert_replays_give(eager, [step.captured(stream)], [stream], replays=2)


def test_twelve_heads_exchange_statistics_only_in_four_times_as_many_sms(sms):
    _, stream = context_and_stream(sms)
    step = Step(FAMILIES["twelve_heads"].on(FREE))
    with torch.cuda.stream(stream):
        assert "attention" in step.plan()
        assert ("rows reduced" in step.plan()) == (sms >= 4 * 12)
    assert "rows reduced" in step.plan()


@pytest.mark.filterwarnings("ignore:.*GreenContext.set_context:FutureWarning")
@pytest.mark.parametrize("name", ["post_residual", "twelve_heads"])
def test_the_default_stream_of_a_current_green_context(name, sms):
    """There is no backward pass, as autograd's thread would have the primary context."""
    context, _ = context_and_stream(sms)
    step = step_for(name, sms)
    context.set_context()
    try:
        ctas, results = step.planned_ctas(), step.forward()
        torch.cuda.current_stream().synchronize()
    finally:
        context.pop_context()
    assert ctas <= sms
    step.assert_close(results)
