"""Chooses the fusions of one graph, as it was traced.

Attention and the heads before it come first, as nothing else has a use for their norms. An MLP is
kept whole, as its activation costs more than a norm. Otherwise, a linear layer before a norm is
preferred to one after it. Its GEMM takes in the residual sum as well, which would otherwise be a
kernel of its own, and its backward pass need not normalize again. Layers that no norm took come
last.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from torch.fx import Graph, Node

from freenorm._compile import planner, sdpa, selective
from freenorm._compile.fusions import layers
from freenorm._compile.fusions.attention import of_attention
from freenorm._compile.fusions.fusion import Fusion
from freenorm._compile.fusions.norms import NormFusions
from freenorm._compile.graph.effects import Effects
from freenorm._compile.hazards import LATE_OPERAND, Hazards
from freenorm._compile.patterns.attention import Attention, find_attentions, is_only_attended
from freenorm._compile.patterns.heads import find_projections
from freenorm._compile.patterns.linears import Linear, Linears
from freenorm._compile.patterns.mlps import Mlp, Mlps
from freenorm._compile.patterns.norms import Norm, find_norms
from freenorm._compile.patterns.sums import Sum, Sums
from freenorm._compile.patterns.values import Values
from freenorm._plan import Plan, pytorch_plan

_TAKEN = "another fusion has its linear layer"


@dataclass(frozen=True)
class Scope:
    """What surrounds a graph."""

    takes_attention: bool = True
    refusal: str | None = None  # Why nothing in it may be fused.
    selection: selective.Selection | None = None
    arguments: list[list[Node]] = field(default_factory=list)  # What each input is given.
    sources: dict[Node, list[Node]] = field(default_factory=dict)  # See `Values`.


class Choices:
    """No two fusions replace the same node."""

    def __init__(self, graph: Graph, scope: Scope) -> None:
        self.graph, self.scope, self.effects = graph, scope, Effects(graph)
        self.norms, self.values = find_norms(graph), Values(scope.sources)
        self.attentions = find_attentions(graph, self.values)
        boundaries = {node for norm in self.norms for node in (norm.x, norm.output)}
        boundaries |= {it.output()[0] for it in self.attentions if isinstance(it, Attention)}
        self.linears = Linears(graph, boundaries)
        self.projections = find_projections(self.linears, self.norms, self.values)
        self._mlps, self._sums = Mlps(self.linears), Sums(graph, self.linears, self.norms)
        self._of_norms = NormFusions(self.linears, self._mlps, self._sums)
        self._hazards = Hazards(self.effects, self.linears)
        self._saves_products = bool(
            scope.selection and scope.selection.saves_products(self.linears)
        )
        self._taken: set[Node] = set()
        self.fusions: list[Fusion] = []
        # For the core of each norm and attention, the last plan of each function that was tried.
        self.plans: dict[Node, dict[str, Plan]] = {}
        if scope.refusal is None:
            self._choose_attention()
            self._choose_heads(transformed=True)
            self._choose_norms()
            self._choose_layers()

    def is_taken(self, node: Node) -> bool:
        return node in self._taken

    def _objection(self, fusion: Fusion) -> str | None:
        if not self._taken.isdisjoint(fusion.replaced):
            return _TAKEN
        for other in self.fusions:
            for first, second in ((other, fusion), (fusion, other)):
                if first.place > second.place and first.output_nodes & second.operands:
                    return LATE_OPERAND
        if self._saves_products and selective.saves_more_than_products(fusion):
            return selective.SAVES_MORE
        return self._hazards.of(fusion)

    def _plan(self, fusion: Fusion) -> Plan:
        objection = self._objection(fusion)
        return pytorch_plan(objection) if objection else planner.plan(fusion)

    def _record(self, fusion: Fusion, plan: Plan, *cores: Node) -> bool:
        for core in (*cores, *(norm.core for norm in fusion.norms)):
            self.plans.setdefault(core, {})[fusion.name] = plan
        if plan.fused:
            self._taken |= fusion.replaced
            self.fusions.append(fusion)
        return plan.fused

    def _take_first(self, candidates: Iterable[Fusion]) -> bool:
        return any(self._record(fusion, self._plan(fusion)) for fusion in candidates)

    def _choose_attention(self) -> None:
        for found in self.attentions if self.scope.takes_attention else ():
            for fusion in of_attention(found, self.norms) if isinstance(found, Attention) else ():
                plan = self._plan(fusion)
                if plan.fused and (reason := sdpa.why_slower(fusion, found.core)):
                    plan = pytorch_plan(reason)
                if self._record(fusion, plan, found.core):
                    break

    def _choose_heads(self, *, transformed: bool) -> None:
        """Heads alone gain only going backward, where one pass joins their gradients."""
        for parts in self.projections:
            fusion = layers.of_heads(parts)
            # Inductor would take a norm or a copy into whatever else it does to the heads.
            is_last = all(it.rope or is_only_attended(it.node, fusion.dtype) for it in parts[:2])
            if (
                parts[0].is_transformed == transformed
                and is_last
                and (transformed or fusion.trains)
            ):
                self._take_first([fusion])

    def _preferred(
        self, norm: Norm, claimed: set[Linear], reserved: set[Linear]
    ) -> Iterator[Fusion]:
        """All but `norm_linear`, best first."""
        # An MLP goes with the norm after it. In Llama, the norm before it makes for a slower step.
        after = list(self._of_norms.with_mlp_after(norm))
        yield from self._of_norms.with_mlp_before(norm)
        yield from (fusion for fusion in after if claimed.isdisjoint(fusion.linears))
        yield from self._of_norms.with_linear_before(norm, reserved)
        yield from (fusion for fusion in after if not claimed.isdisjoint(fusion.linears))

    def _claim(self, norm: Norm) -> list[Linear]:
        """The layers of the MLP before it, if it can take them."""
        candidates = self._of_norms.with_mlp_before(norm)
        return next((fusion.linears for fusion in candidates if self._plan(fusion).fused), [])

    def _free_norms(self) -> Iterator[Norm]:
        return (norm for norm in self.norms if not self.is_taken(norm.core))

    def _choose_norms(self) -> None:
        sums = [found for norm in self._free_norms() for found in self._of_norms.sums_before(norm)]
        claimed = {linear for norm in self._free_norms() for linear in self._claim(norm)}
        reserved = claimed | {found.linear for found in sums}
        for mlp in self._mlps.all:
            alone = layers.of_a_sum(mlp.down.output, Sum(mlp.down), mlp)
            if claimed.isdisjoint(mlp.linears) and self._plan(alone).fused:
                reserved.update(mlp.linears[:-1])
        # A branch's norm waits, since the norm after the sum may take both.
        in_branches = {found.norm for found in sums}
        for is_in_branch in (False, True):
            for norm in self._free_norms():
                if (norm in in_branches) == is_in_branch:
                    self._take_first(self._preferred(norm, claimed, reserved))
        # Only now, so that no `norm_linear` takes a layer that a later norm has a better use for.
        for norm in self._free_norms():
            self._take_first(
                self._of_norms.with_linears_after(norm, activates=not self._saves_products)
            )

    def _is_worth_taking(self, total: Node, found: Sum) -> bool:
        """Inductor adds for nothing in a kernel that makes the residual, or that reads the sum."""
        residual = found.residual
        if residual is None or found.norm is not None:
            return False
        is_stored = residual.op == "placeholder" or len(residual.users) > 1
        is_stored |= self.is_taken(residual) or self.linears.making(residual) is not None
        is_read_by_inductor = any(norm.x is total for norm in self._free_norms())
        is_needed = (
            self.linears.among_users(total)
            or any(total in fusion.operands for fusion in self.fusions)
            or any(user.op == "output" or user in self.effects.nodes for user in total.users)
        )
        return bool(is_stored and is_needed and not is_read_by_inductor)

    def _of_layer(self, linear: Linear, mlp: Mlp | None) -> Iterator[Fusion]:
        for total, found in self._sums.ending(linear):
            if self._is_worth_taking(total, found):
                yield layers.of_a_sum(total, found, mlp)
        if mlp:
            yield layers.of_a_sum(linear.output, Sum(linear), mlp)

    def _choose_layers(self) -> None:
        for mlp in self._mlps.all:
            self._take_first(self._of_layer(mlp.down, mlp))
        self._choose_heads(transformed=False)
        for linear in self.linears:
            self._take_first(self._of_layer(linear, None))
