"""Runs the links of an operation: eagerly, for a tracer, or as PyTorch operators."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from freenorm import _plan
from freenorm._autograd import checkpointing
from freenorm._autograd.link import Inputs, Links
from freenorm._autograd.node import Node
from freenorm._autograd.wiring import backward_links
from freenorm._calls import nested
from freenorm._calls.autocast import NO_CASTS, Casts
from freenorm._calls.checks import Operands
from freenorm._calls.dropout import draw_seed
from freenorm._calls.links import (
    LinearNorm,
    LinearResults,
    NormLinear,
    NormLinearHeads,
    outputs_of,
    with_outputs,
    with_seed,
)
from freenorm._calls.operation import Call, Result
from freenorm._calls.stages import AddNorm, NormResults, PerRow
from freenorm._calls.tracing import is_forward_mode, is_traced, is_transformed
from freenorm._ops import compiler, library
from freenorm._ops.batching import Merger
from freenorm._ops.operator import NativeOperator, Operator
from freenorm._ops.operators import linear_norm, norm, norm_linear, norm_linear_heads

Wiring = Callable[[Inputs, Tensor, Sequence[Any], list[int]], Links]

_CANNOT_BE_FOLDED = "an affine for each sample cannot be folded into the weights after its norm"


def _next_input(results: Any) -> Tensor:
    output: Tensor = results.outputs[0] if isinstance(results, LinearResults) else results.output
    return output


def _returned(results: Sequence[Any]) -> list[Tensor]:
    """What the caller gets: the last link's outputs, then any sum, and then any output's copy."""
    outputs = outputs_of(results[-1])
    for each in results:
        if isinstance(each, NormResults):
            if each.sum is not None:
                outputs.append(each.sum)
            if each.output_copy is not None:
                outputs.append(each.output_copy)
    return outputs


def _has_norm(link: Any) -> bool:
    if isinstance(link, LinearNorm):
        return link.tail.norm.is_present or link.tail.branch.norm.is_present
    return not isinstance(link, (NormLinear, NormLinearHeads)) or link.norm.is_present


def _takes(link: Any, request: list[int]) -> bool:
    if isinstance(link, LinearNorm) and not link.tail.norm.is_present:
        return not _plan.is_for_a_norm_first(request)
    return _has_norm(link) and not isinstance(link, AddNorm)


def _requests(links: Sequence[Any], request: list[int]) -> list[list[int]]:
    """A request is meant for the last GEMM with a norm, or with a sum that `linear_norm` runs."""
    meant = max((index for index, link in enumerate(links) if _takes(link, request)), default=None)
    if meant is None:
        of_a_sum, of_others = _plan.for_other_links(request), _plan.without_a_norm(request)
        return [of_a_sum if isinstance(link, LinearNorm) else of_others for link in links]
    return [
        request if index == meant else _plan.for_other_links(request, keeps_tile=index < meant)
        for index in range(len(links))
    ]


def _requires_grad(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return any(map(_requires_grad, value))
    return isinstance(value, Tensor) and value.requires_grad


def needs_gradients(x: Tensor, links: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and (x.requires_grad or _requires_grad(links))


class LinkSequence:
    """Forward operators, each of which takes the output of the one before."""

    def __init__(
        self, name: str, operators: Sequence[NativeOperator], wiring: Wiring = backward_links
    ) -> None:
        self.operators, self.wiring = operators, wiring
        self.no_saves = [operator.parameters["saves"]() for operator in operators]
        self._no_requests: list[list[int]] = [[] for _ in operators]
        title = f"Freenorm{name.title().replace('_', '')}"
        self._node: Any = type(title, (Node,), {})
        self._tail: Any = type(f"{title}Tail", (checkpointing.Tail,), {})

    def through_references(self, x: Tensor, links: Sequence[Any]) -> list[Any]:
        results = []
        for operator, link, own in zip(self.operators, links, self.no_saves, strict=True):
            results.append(operator.reference(x, link, [], own))
            x = _next_input(results[-1])
        return results

    def run(
        self, x: Tensor, links: Sequence[Any], request: list[int], casts: Casts = NO_CASTS
    ) -> list[Any]:
        """Returns every link's results, behind one node if anything gets a gradient."""
        requests = _requests(links, request) if request else self._no_requests
        if not needs_gradients(x, links):
            return self._launch(x, links, requests, self.no_saves)
        inputs = Inputs(x, casts)
        backward = self.wiring(inputs, x, links, request)
        saves = [link.saves for link in backward[-len(links) :]]
        stand_ins = backward[-1].stand_ins(x, links[-1]) if checkpointing.has_hooks() else None
        if stand_ins is None:
            results = self._launch(x, links, requests, saves)
            self._node.record(inputs, backward, results)
            return results
        results = self._launch(x, links[:-1], requests, saves)
        self._node.record(inputs, backward, [*results, stand_ins])
        x = _next_input(results[-1]) if results else x
        last = partial(self.operators[-1], x, links[-1], requests[-1], saves[-1])
        outputs = self._tail.apply(last, *outputs_of(stand_ins))
        return [*results, with_outputs(stand_ins, list(outputs))]

    def plan(self, x: Tensor, links: Sequence[Any], request: list[int]) -> _plan.Plan:
        """Lists every link's kernels. The first norm that is not fused, or the last, says why."""
        if not self.operators[-1].has_planner:
            return _plan.Plan(False, "the streaming norm", "there is no GEMM to fuse with")
        requests, plans = _requests(links, request), []
        for index, link in enumerate(links):
            if isinstance(link, AddNorm):
                plans.append(_plan.Plan(False, "the streaming norm", _CANNOT_BE_FOLDED))
                x = x.new_empty_strided(x.shape, [0] * x.dim(), dtype=link.output_dtype)
                continue
            plans.append(self.operators[index].plan(x, link, requests[index], self.no_saves[index]))
            if index + 1 < len(links):
                weight = link.linears.weights[0]
                x = checkpointing.stand_in(x, weight, weight.dtype)
        norms = [plan for plan, link in zip(plans, links, strict=True) if _has_norm(link)]
        deciding = next((plan for plan in norms if not plan.fused), (norms or plans)[-1])
        kernels = "; then ".join(plan.kernel for plan in plans)
        microseconds = sum(plan.microseconds for plan in plans)
        return replace(deciding, kernel=kernels, microseconds=microseconds)

    def _launch(
        self, x: Tensor, links: Sequence[Any], requests: Sequence[Any], saves: Sequence[Any]
    ) -> list[Any]:
        results: list[Any] = []
        with torch._C._AutoDispatchBelowAutograd():
            for index, link in enumerate(links):
                x = _next_input(results[-1]) if index else x
                own = self.operators[index](x, link, requests[index], saves[index])
                results.append(checkpointing.savable(own))
        return results


def make_differentiable(operator: NativeOperator, wiring: Wiring = backward_links) -> None:
    """Gives a forward operator a node of its own, for a graph that was traced below autograd."""
    alone = LinkSequence(operator.name.removeprefix("freenorm::_"), [operator], wiring)

    @operator.structured
    def with_gradients(x: Tensor, link: Any, request: list[int], saves: Any) -> Any:
        # The node chooses what is saved. Only the reference can differentiate any other choice.
        needed = wiring(Inputs(x), x, [link], request)[-1].saves
        if is_transformed() or saves not in (needed, *alone.no_saves):
            return operator.reference(x, link, request, saves)
        return alone.run(x, [link], request)[0]

    def autograd_kernel(*flat: object) -> Any:
        if is_forward_mode() or (torch.is_grad_enabled() and _requires_grad(flat)):
            return with_gradients(*flat)
        with torch._C._AutoDispatchBelowAutograd():
            return operator.call_flat(flat)

    torch.library.impl(operator.name, "Autograd", autograd_kernel)


for _operator in (norm, linear_norm, norm_linear, norm_linear_heads):
    make_differentiable(_operator)


class Chain(LinkSequence):
    """An operation. Tracers and `vmap` see it as one operator, which is derived from its links."""

    def __init__(
        self,
        name: str,
        *,
        form: str = "",
        wiring: Wiring = backward_links,
        merger: Merger | None = None,
        **operators: NativeOperator,
    ) -> None:
        """Each keyword names a link, and gives the operator that runs it.

        A `form` tells apart the operators of one function's chains.
        """
        super().__init__(name, list(operators.values()), wiring)
        links = {role: operator.parameters["link"] for role, operator in operators.items()}
        # Dynamo guards on `source`, so even code that it loads without tracing is of this source.
        parameters = {"x": PerRow, **links, "request": list[int], "casts": Casts, "source": int}
        self.entry = Operator(f"{name}{form}_chain", parameters, list[Tensor], merger)

        @self.entry.structured
        def decomposition(x: Tensor, *rest: Any) -> list[Tensor]:
            *links, request, casts, _ = rest
            if is_transformed():
                return _returned(self.through_references(x, links))
            return _returned(self.run(x, links, request, casts))

        torch.library.impl(self.entry.name, "CompositeImplicitAutograd", decomposition)


class ChainCall(Call[Result]):
    """A chain with its input and its links. The attributes' defaults suit most functions."""

    nested_like: Any = None  # A nested tensor, like which the results are nested.
    returns_tuple = False  # If not, a single result is returned by itself.

    def __init__(self, chain: Chain, operands: Operands, x: Tensor, *links: Any) -> None:
        self.chain, self.operands, self.x, self.links = chain, operands, x, links

    def unsupported_reason(self) -> str | None:
        """Why the call runs as PyTorch operators, or None if our kernels take it."""
        return library.unsupported_reason(self.x, self.operands.dtype)

    def request(self) -> list[int]:
        return _plan.request

    def kernel_input(self) -> Tensor:
        return self.x

    def seeded(self, seed: Tensor) -> tuple[Any, ...]:
        return tuple([with_seed(link, seed) for link in self.links])

    def run(self) -> Any:
        chain, links, request = self.chain, self.links, self.request()
        casts = self.operands.casts
        if self.operands.has_dropout:
            seed = draw_seed(self.x.device)
            links = self.seeded(seed if self.adapt_seed is None else self.adapt_seed(seed))
        # Only the first tracer of torch.compile can tell forward mode, so it decides here.
        if self.unsupported_reason() or is_forward_mode():
            outputs = _returned(chain.through_references(self.x, links))
        elif is_traced():
            outputs = chain.entry(self.kernel_input(), *links, request, casts, compiler.SOURCE)
        else:  # This saves a round trip through the dispatcher.
            outputs = _returned(chain.run(self.kernel_input(), links, request, casts))
        if self.nested_like is not None:
            outputs = [nested.pack_like(self.nested_like, each) for each in outputs]
        return tuple(outputs) if self.returns_tuple or len(outputs) > 1 else outputs[0]

    def plan(self) -> _plan.Plan:
        if reason := self.unsupported_reason():
            return _plan.pytorch_plan(reason)
        return self.chain.plan(self.kernel_input(), self.links, self.request())
