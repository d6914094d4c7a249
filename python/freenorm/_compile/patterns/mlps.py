"""Finds plain and gated MLPs whose widths suit our GEMMs."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from torch.fx import Node

from freenorm._calls.activations import ActivationName
from freenorm._compile.graph import nodes
from freenorm._compile.patterns.activations import activation_after
from freenorm._compile.patterns.halves import halves_of
from freenorm._compile.patterns.linears import Linear, Linears

_Finder = Callable[[Node], Linear | None]  # From a result to the layer that makes it.


@dataclass(eq=False)
class Mlp:
    """`down(activation(up(x)))`, or `down(activation(gate(x)) * up(x))`."""

    gate: Linear | None
    up: Linear
    down: Linear
    activation: ActivationName
    linears: list[Linear]  # As the graph has them. There, `gate` and `up` may be one joined layer.


def _gating(activated: Node, gate: Linear, making: _Finder) -> tuple[Linear, Node] | None:
    """The up projection that alone multiplies it, and their product."""
    while (user := nodes.sole_user(activated)) and nodes.unchanged_input(user) is activated:
        activated = user
    up = making(nodes.other_operand(user, "mul", activated))
    return (up, user) if user and up and up.x is gate.x and len(up.output.users) == 1 else None


def _mlp(first: Linear, linears: Linears, making: _Finder) -> Mlp | None:
    """The one in which this layer's result is activated. `making` finds any up projection."""
    activation, activated = activation_after(first.output)
    if activation is None:
        return None
    up, hidden = _gating(activated, first, making) or (first, activated)
    downs = linears.reading(hidden)
    if len(downs) != 1:
        return None
    gate = None if up is first else first
    layers = [linear for linear in (gate, up, downs[0]) if linear]
    is_aligned = all(linear.is_aligned for linear in layers)
    return Mlp(gate, up, downs[0], activation, layers) if is_aligned else None


def _mlps(first: Linear, linears: Linears) -> Iterator[Mlp]:
    """The one in which this layer's result is activated, or one half of it gates the other."""
    if mlp := _mlp(first, linears, linears.making):
        yield mlp
    halves = {half.output: half for half in halves_of(first)}
    for half in halves.values():
        if (mlp := _mlp(half, linears, halves.get)) and mlp.gate:
            yield replace(mlp, linears=[first, mlp.down])


class Mlps:
    """All those of a graph. In a longer chain, one's down projection is the next one's up."""

    def __init__(self, linears: Linears) -> None:
        found = [mlp for linear in linears for mlp in _mlps(linear, linears)]
        self.all = found
        self._by_down = {mlp.down: mlp for mlp in found}
        self._by_readers = {frozenset(mlp.linears[:-1]): mlp for mlp in found}

    def ending_in(self, down: Linear) -> Mlp | None:
        return self._by_down.get(down)

    def starting_with(self, readers: list[Linear]) -> Mlp | None:
        """The one whose up projection and any gate are all of these."""
        return self._by_readers.get(frozenset(readers))
