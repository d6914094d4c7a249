"""The guard bands notice what they are there to notice."""

import pytest
import torch

from support.guard_bands import GuardBands, bytes_of
from support.layouts import LAYOUTS


@pytest.mark.parametrize(("side", "offset"), [("before", -1), ("after", 15)])
def test_a_write_one_element_outside_a_result(device, side, offset):
    bands = GuardBands(device)
    x = bands.input(torch.ones(3, 5, device=device))
    with bands.around_allocations():
        result = x.new_empty(3, 5, dtype=torch.bfloat16)
    assert result.isnan().all()
    assert bands.holds(result)
    assert not bands.holds(x.new_empty(3))
    result.copy_(x)
    bands.assert_intact()
    result.as_strided([1], [1], result.storage_offset() + offset).zero_()
    with pytest.raises(AssertionError, match=f"wrote {side} 30 bytes"):
        bands.assert_intact()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_input_keeps_its_layout_and_may_not_change(device, layout):
    original = LAYOUTS[layout](torch.randn(3, 5, device=device))
    bands = GuardBands(device)
    x = bands.input(original)
    assert (x.stride(), x.data_ptr() % 64) == (original.stride(), original.data_ptr() % 64)
    assert torch.equal(x, original)
    assert len(bytes_of(x)) > len(bytes_of(original))
    x[-1, -1] += 1
    with pytest.raises(AssertionError, match="an input was modified"):
        bands.assert_intact()
