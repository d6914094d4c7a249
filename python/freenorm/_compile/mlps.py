"""Finds plain and gated MLPs whose widths suit our GEMMs."""

from dataclasses import dataclass

from torch.fx import Node

from freenorm._calls.activations import ActivationName
from freenorm._compile import nodes
from freenorm._compile.activations import activation_after
from freenorm._compile.linears import Linear, Linears


@dataclass(eq=False)
class Mlp:
    """`down(activation(up(x)))`, or `down(activation(gate(x)) * up(x))`."""

    gate: Linear | None
    up: Linear
    down: Linear
    activation: ActivationName

    @property
    def linears(self) -> list[Linear]:
        return [linear for linear in (self.gate, self.up, self.down) if linear]


def _gating(activated: Node, gate: Linear, linears: Linears) -> tuple[Linear, Node] | None:
    """The up projection that alone multiplies it, and their product."""
    while (user := nodes.sole_user(activated)) and nodes.unchanged_input(user) is activated:
        activated = user
    up = linears.making(nodes.other_operand(user, "mul", activated))
    return (up, user) if user and up and up.x is gate.x and len(up.output.users) == 1 else None


def _mlp(first: Linear, linears: Linears) -> Mlp | None:
    """The one in which this layer's result is activated."""
    activation, activated = activation_after(first.output)
    if activation is None:
        return None
    up, hidden = _gating(activated, first, linears) or (first, activated)
    downs = linears.reading(hidden)
    if len(downs) != 1:
        return None
    mlp = Mlp(None if up is first else first, up, downs[0], activation)
    return mlp if all(linear.is_aligned for linear in mlp.linears) else None


class Mlps:
    """All those of a graph. In a longer chain, one's down projection is the next one's up."""

    def __init__(self, linears: Linears) -> None:
        found = [mlp for linear in linears if (mlp := _mlp(linear, linears))]
        self._by_down = {mlp.down: mlp for mlp in found}
        self._by_readers = {frozenset(mlp.linears[:-1]): mlp for mlp in found}

    def ending_in(self, down: Linear) -> Mlp | None:
        return self._by_down.get(down)

    def starting_with(self, readers: list[Linear]) -> Mlp | None:
        """The one whose up projection and any gate are all of these."""
        return self._by_readers.get(frozenset(readers))
