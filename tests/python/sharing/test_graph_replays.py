"""Each family's graphs keep their bits, replayed alone or two at a time."""

import pytest
import torch

from support.families import FAMILIES, Step, assert_replays_give, each_family

pytestmark = pytest.mark.hopper


@each_family
def test_one_graph_and_then_two_at_once(name):
    capturing, *streams = (torch.cuda.Stream() for _ in range(3))
    with torch.cuda.stream(capturing):
        step = Step(FAMILIES[name])
    # The graphs would share any state that belonged to the stream on which they were captured.
    captures = [step.captured(capturing) for _ in streams]
    assert_replays_give(step.expected, captures[:1], streams[:1], replays=10)
    assert_replays_give(step.expected, captures, streams, replays=25)
