"""Python and the compiled library agree on every operator's signature. This needs no GPU."""

import re

import pytest
import torch

from freenorm import _plan
from freenorm._calls import activations
from freenorm._ops import library

pytestmark = pytest.mark.skipif(bool(library.LOAD_FAILURE), reason=str(library.LOAD_FAILURE))


@pytest.fixture(scope="module")
def description():
    return torch.ops.freenorm._describe_binding().splitlines()


def test_the_enumerations_have_the_same_order(description):
    assert description[0].split() == ["activations", *map(str, activations.NAMES)]
    assert description[1].split() == ["paths", *_plan.PATHS]


def test_each_argument_and_result_has_the_same_name_type_and_place(description):
    names = [re.match(r"\w+", line)[0] for line in description[2:]]
    schemas = [str(getattr(torch.ops.freenorm, name).default._schema) for name in names]
    # The stable ABI passes a SymInt as a plain integer.
    expected = [each.removeprefix("freenorm::").replace("SymInt", "int") for each in schemas]
    assert description[2:] == expected


def test_every_operator_that_needs_a_cuda_kernel_has_one(description):
    ours = [
        name for name in torch._C._dispatch_get_all_op_names() if name.startswith("freenorm::_")
    ]
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    native = {name for name in ours if has_kernel(name, "CPU") or "::_plan_" in name}
    assert native == {"freenorm::" + re.match(r"\w+", line)[0] for line in description[2:]}
    assert all(has_kernel(name, "CUDA") for name in native)


@pytest.mark.parametrize(("setting", "seen"), [(None, 0), (0, 0), (16, 16), (1000, 1000)])
def test_the_binding_sees_pytorchs_sm_carve_out(setting, seen):
    before = torch._C._get_sm_carveout_experimental()
    try:
        torch._C._set_sm_carveout_experimental(7)
        assert torch.ops.freenorm._sm_carveout() == 7
        torch._C._set_sm_carveout_experimental(setting)
        assert torch.ops.freenorm._sm_carveout() == seen
    finally:
        torch._C._set_sm_carveout_experimental(before)
