"""Chooses a fusion for each norm, on the graph as it was traced.

An MLP is kept whole, as its activation costs more than a norm. Otherwise, a linear layer before the
norm is preferred to one after it. Its GEMM takes in the residual sum as well, which would otherwise
be a kernel of its own, and its backward pass need not normalize again. Where a norm does go
into the GEMM after it, the layer before it may still take in that sum, as a call of `linear`.
"""

import re
from collections.abc import Iterable, Iterator

from torch.fx import Graph, Node

from freenorm._compile import fusions, planner
from freenorm._compile.effects import Effects
from freenorm._compile.fusions import Fusion
from freenorm._compile.hazards import RESHAPED, Hazards
from freenorm._compile.linears import Linear, Linears
from freenorm._compile.mlps import Mlps
from freenorm._compile.norms import Norm, find_norms, unfit_norms
from freenorm._compile.report import NormDecision
from freenorm._plan import Plan, pytorch_plan

_ALONE = "no linear layer makes its input, and its result does not go only to linear layers"
# A norm that is left gives the reasons of the simplest fusion on each side.
_REPORTED = ("linear_norm", "norm_linear")
_NORM_FIRST = ("norm_linear", "norm_mlp")
_WITH_THE_SUM = "; its input comes from linear, which adds the residual"


def _name(core: Node) -> str:
    """The path of the module that holds it, as in a `state_dict`, or else its node's name."""
    stack = list(core.meta.get("nn_module_stack", {}).values())
    path = re.sub(r"^[LG]\['\w+'\]|\._modules", "", stack[-1][0]) if stack else ""
    return re.sub(r"\['?(\w+)'?\]", r".\1", path).lstrip(".") or core.name


def _taken(plans: dict[str, Plan]) -> list[str]:
    """The function that took the norm, and then any that took its input."""
    return [function for function, plan in plans.items() if plan.fused]


def _decision(norm: Norm, plans: dict[str, Plan], effects: Effects) -> NormDecision:
    if taken := _taken(plans):
        reason = plans[taken[0]].reason + (_WITH_THE_SUM if "linear" in taken else "")
        return NormDecision(_name(norm.core), taken[0], reason)
    reasons = [f"as {name}, {plans[name].reason}" for name in _REPORTED if name in plans]
    if not reasons:
        # A linear layer is not even found if the shapes around it no longer agree.
        terms = [norm.x, *norm.x.all_input_nodes, *norm.output.users]
        near = [each for node in terms for each in (node, *node.all_input_nodes)]
        reasons = [RESHAPED if effects.reshapes(near, since=norm.core) else _ALONE]
    return NormDecision(_name(norm.core), None, "; ".join(reasons))


def _unfit(graph: Graph) -> list[NormDecision]:
    return [NormDecision(_name(node), None, reason) for node, reason in unfit_norms(graph)]


def leave(graph: Graph, reason: str) -> list[NormDecision]:
    """The decisions for a graph in which nothing may be fused."""
    found = [NormDecision(_name(norm.core), None, reason) for norm in find_norms(graph)]
    return found + _unfit(graph)


class _Choices:
    """No two fusions replace the same node."""

    def __init__(self, effects: Effects, norms: list[Norm], linears: Linears) -> None:
        self._linears = linears
        self._mlps = Mlps(linears)
        self._hazards = Hazards(effects, linears)
        self._taken: set[Node] = set()
        self.fusions: list[Fusion] = []
        # The layers of the MLPs that the norms after them can take.
        self._claimed = {linear for norm in norms for linear in self._claim(norm)}
        self._reserved = self._claimed | {
            found.linear for norm in norms for found in fusions.sums_before(norm, linears)
        }

    def _plan(self, fusion: Fusion) -> Plan:
        if not self._taken.isdisjoint(fusion.replaced()):
            return pytorch_plan("another norm has its linear layer")
        hazard = self._hazards.of(fusion)
        return pytorch_plan(hazard) if hazard else planner.plan(fusion)

    def _claim(self, norm: Norm) -> list[Linear]:
        candidates = fusions.with_mlp_before(norm, self._linears, self._mlps)
        return next((fusion.linears for fusion in candidates if self._plan(fusion).fused), [])

    def preferred(self, norm: Norm) -> Iterator[Fusion]:
        """All but `norm_linear`, best first."""
        # An MLP goes with the norm after it. In Llama, the norm before it makes for a slower step.
        after = list(fusions.with_mlp_after(norm, self._linears, self._mlps))
        yield from fusions.with_mlp_before(norm, self._linears, self._mlps)
        yield from (fusion for fusion in after if self._claimed.isdisjoint(fusion.linears))
        yield from fusions.with_linear_before(norm, self._linears, self._reserved)
        yield from (fusion for fusion in after if not self._claimed.isdisjoint(fusion.linears))

    def take_first(self, candidates: Iterable[Fusion]) -> dict[str, Plan]:
        """Returns the last plan of each function that it tried."""
        plans: dict[str, Plan] = {}
        for fusion in candidates:
            plan = plans[fusion.function.__name__] = self._plan(fusion)
            if plan.fused:
                self._taken |= fusion.replaced()
                self.fusions.append(fusion)
                break
        return plans


def choose(graph: Graph) -> tuple[list[Fusion], list[NormDecision]]:
    norms = find_norms(graph)
    linears = Linears(graph, {node for norm in norms for node in (norm.x, norm.output)})
    effects = Effects(graph)
    choices = _Choices(effects, norms, linears)
    tried = [choices.take_first(choices.preferred(norm)) for norm in norms]
    # Only now, so that no `norm_linear` takes a layer that a later norm has a better use for.
    for norm, plans in zip(norms, tried, strict=True):
        if not _taken(plans):
            plans |= choices.take_first(fusions.with_linears_after(norm, linears))
    # Last, so that a layer is left to `linear` only if no norm has a use for it.
    for norm, plans in zip(norms, tried, strict=True):
        if any(function in _NORM_FIRST for function in _taken(plans)):
            plans |= choices.take_first(fusions.of_the_sum_before(norm, linears))
    decisions = [_decision(*each, effects) for each in zip(norms, tried, strict=True)]
    return choices.fusions, decisions + _unfit(graph)
