"""Says what became of each norm and each attention of a graph, and why."""

import re
from collections.abc import Iterator

from torch.fx import Node

from freenorm._compile.choices import Choices
from freenorm._compile.fusions.fusion import Fusion
from freenorm._compile.graph import nodes
from freenorm._compile.hazards import RESHAPED
from freenorm._compile.patterns import dropout
from freenorm._compile.patterns.attention import Unfit
from freenorm._compile.patterns.norms import Norm
from freenorm._compile.patterns.unfit import unfit
from freenorm._compile.report import Decision

_ALONE = "no linear layer makes its input, and its result does not go only to linear layers"
_ADAPTED = "its input is a sum of two linear layers, as under LoRA, and no GEMM of ours adds those"
_NOT_ASKED = "the option freenorm.attention is off"
_UNKNOWN_TABLES = "its RoPE has a table for each column, whose two values for a pair might differ"
_AFTER_THE_PRODUCT = "the layer before it takes it in"
_WITH_THE_SUM = "; its input comes from linear, which adds the residual"
# A norm that is left gives the reasons of the simplest fusion on each side.
_REPORTED = ("linear", "linear_norm", "norm_linear")


def _name(core: Node) -> str:
    """The path of the module that holds it, as in a `state_dict`, or else its node's name."""
    stack = list(core.meta.get("nn_module_stack", {}).values())
    path = re.sub(r"^[LG]\['\w+'\]|\.__dict__|\._modules", "", stack[-1][0]) if stack else ""
    return re.sub(r"\['?(\w+)'?\]", r".\1", path).lstrip(".").removeprefix("_modules.") or core.name


class _Decisions:
    def __init__(self, choices: Choices) -> None:
        self._choices = choices
        self._takers = {node: fusion for fusion in choices.fusions for node in fusion.replaced}

    def _taken(self, core: Node) -> tuple[str, str] | None:
        """The function, and the planner's reason."""
        fusion = self._takers.get(core)
        return (fusion.name, self._choices.plans[core][fusion.name].reason) if fusion else None

    def _layers_before(self, node: Node, depth: int = 5) -> int:
        """How many linear layers are summed into it."""
        if self._choices.linears.making(node):
            return 1
        is_step = depth and nodes.operation(node) in ("add", "mul", "dropout", *nodes.CASTS)
        terms = (it for it in node.all_input_nodes if len(it.users) == 1) if is_step else ()
        return sum(self._layers_before(term, depth - 1) for term in terms)

    def _why_left(self, norm: Norm) -> str:
        plans = self._choices.plans.get(norm.core, {})
        names = {plans[name].reason: name for name in _REPORTED if name in plans}
        reasons = [f"as {name}, {reason}" for reason, name in names.items()]
        if "linear_norm" not in plans:
            if self._layers_before(norm.x) > 1:
                reasons.insert(0, _ADAPTED)
            if any(map(dropout.is_kept, norm.x.all_input_nodes)):
                reasons.insert(0, dropout.KEPT)
        # A linear layer is not even found if the shapes around it no longer agree.
        terms = [norm.x, *norm.x.all_input_nodes, *norm.output.users]
        near = [each for node in terms for each in (node, *node.all_input_nodes)]
        is_reshaped = self._choices.effects.reshapes(near, since=norm.core)
        return "; ".join(reasons) or (RESHAPED if is_reshaped else _ALONE)

    def of_norm(self, norm: Norm) -> Decision:
        if taken := self._taken(norm.core):
            function, reason = taken
            maker = self._takers.get(norm.x)
            if function in ("linear", "mlp"):
                reason = _AFTER_THE_PRODUCT
            elif function.startswith("norm_") and maker is not None and maker.name == "linear":
                reason += _WITH_THE_SUM
            return Decision(_name(norm.core), function, reason)
        parts = (part for parts in self._choices.projections for part in parts)
        is_before_rope = any(part.norm is norm and part.has_unknown_tables for part in parts)
        reason = _UNKNOWN_TABLES if is_before_rope else self._why_left(norm)
        return Decision(_name(norm.core), None, self._choices.scope.refusal or reason)

    def of_attention(self, core: Node, unfit_reason: str | None) -> Decision:
        scope, plans = self._choices.scope, self._choices.plans.get(core, {})
        refusal = scope.refusal or (None if scope.takes_attention else _NOT_ASKED) or unfit_reason
        function, reason = self._taken(core) or (None, refusal or plans["gdpa"].reason)
        return Decision(_name(core), function, reason, "attention")

    def __iter__(self) -> Iterator[tuple[Node, Decision]]:
        choices, known = self._choices, set()
        for norm in choices.norms:
            known |= _between([norm.x], norm.core)
            yield norm.core, self.of_norm(norm)
        for found in choices.attentions:
            if isinstance(found, Unfit):
                known.add(found.core)
                yield found.core, self.of_attention(found.core, found.reason)
            else:
                known |= _between([found.core], found.result.node)
                yield found.core, self.of_attention(found.core, None)
        for node, kind, reason in unfit(choices.graph, known):
            yield node, Decision(_name(node), None, reason, kind)


def _between(starts: list[Node], end: Node) -> set[Node]:
    """The end, and what it is computed from as far back as the starts."""
    found, waiting = set(), [end]
    while waiting:
        if (node := waiting.pop()) not in found and node >= min(starts):
            found.add(node)
            waiting += node.all_input_nodes if node not in starts else []
    return found


def _of_layers(fusion: Fusion) -> Decision:
    options = [name for name in ("rope", "head_dim", "residual") if fusion.arguments.get(name)]
    reason = f"it takes in {', '.join(options) or 'the activation'}"
    return Decision(_name(fusion.linears[0].output), fusion.name, reason, "layer")


def decisions_of(choices: Choices) -> list[Decision]:
    """In the graph's order, and then those for the calls that have no norm and no attention."""
    found = [decision for _, decision in sorted(_Decisions(choices), key=lambda each: each[0])]
    return found + [_of_layers(it) for it in choices.fusions if it.linears and not it.norms]
