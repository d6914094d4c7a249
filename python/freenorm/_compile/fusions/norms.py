"""Calls that take a norm into the GEMM before it, or into the one after it."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node

from freenorm._calls.arithmetic import promoted
from freenorm._compile.fusions.fusion import Fusion, Output
from freenorm._compile.fusions.layers import mlp_parameters, parameters
from freenorm._compile.graph import nodes
from freenorm._compile.graph.nodes import value
from freenorm._compile.patterns.activations import activation_after
from freenorm._compile.patterns.linears import Linear, Linears
from freenorm._compile.patterns.mlps import Mlps
from freenorm._compile.patterns.norms import Norm
from freenorm._compile.patterns.sums import Sum, Sums
from freenorm._functional.linear_norm import linear_norm
from freenorm._functional.linear_norm_linear import linear_norm_linear
from freenorm._functional.mlp_norm import mlp_norm
from freenorm._functional.norm_linear import norm_linear
from freenorm._functional.norm_mlp import norm_mlp


def _with_sum(fusion: Fusion, norm: Norm, found: Sum) -> Fusion:
    """Adds the branch and the residual, and returns the norm's input if anything else needs it."""

    def adding(residual: Node | None) -> Fusion:
        call = fusion.arguments | {"x": fusion.linears[0].x} | norm.arguments()
        call |= replace(found, residual=residual).arguments()
        return replace(fusion, arguments=call, norms=[norm, *filter(None, [found.norm])])

    # A model may add in fp32, and keep its stream in 16 bits.
    narrow = adding(nodes.unwidened(found.residual))
    others, stream = set(norm.x.users) - narrow.replaced, narrow.arguments["residual"]
    total = norm.x
    if stream is not found.residual and found.residual and len(found.residual.users) == 1:
        casts = [
            it for it in others if nodes.cast_input(it) and value(it).dtype == value(stream).dtype
        ]
        if len(others) == len(casts) <= 1:
            found, total = replace(found, residual=stream), next(iter(casts), total)
    fusion = adding(found.residual)
    if not others:
        return fusion
    dtype = fusion.dtype if found.residual is None else value(found.residual).dtype
    outputs = [*fusion.outputs, Output(total, dtype)]
    return replace(fusion, arguments=fusion.arguments | {"return_sum": True}, outputs=outputs)


class NormFusions:
    def __init__(self, linears: Linears, mlps: Mlps, sums: Sums) -> None:
        self._linears, self._mlps, self._sums = linears, mlps, sums

    def sums_before(self, norm: Norm) -> list[Sum]:
        """The two norms of a sandwich share their `eps`, and how their gains are stored."""
        return [
            found
            for found in self._sums.making(norm.x)
            if found.norm is None or found.norm.settings()[1:] == norm.settings()[1:]
        ]

    def _ending_in(self, norm: Norm, found: Sum, *call: Any, layers: list[Linear]) -> Fusion:
        """Under autocast, a post-norm's result is the next residual too, which stays in fp32."""
        y, dtype = norm.output, found.linear.dtype
        fusion = _with_sum(Fusion(call[0], call[1], [Output(y, dtype)], dtype, layers), norm, found)
        # Inductor would compute only those rows of the result that a slice keeps.
        is_sliced = all(nodes.operation(user) in ("getitem", "select") for user in y.users)
        if value(y).dtype in (dtype, torch.float64) or self._linears.reading(y) or is_sliced:
            return fusion
        outputs = [
            Output(y, dtype, is_for_layers=True),
            *fusion.outputs[1:],
            Output(y, torch.float32),
        ]
        return replace(fusion, arguments=fusion.arguments | {"return_fp32": True}, outputs=outputs)

    def with_mlp_before(self, norm: Norm) -> Iterator[Fusion]:
        for found in self.sums_before(norm):
            if mlp := self._mlps.ending_in(found.linear):
                yield self._ending_in(
                    norm, found, mlp_norm, mlp_parameters(mlp), layers=mlp.linears
                )

    def with_linear_before(self, norm: Norm, reserved: set[Linear]) -> Iterator[Fusion]:
        """The `reserved` layers are left for later norms."""
        readers = self._linears.reading(norm.output)
        for found in self.sums_before(norm):
            first, dtype = found.linear, found.linear.dtype
            if len(readers) == 1 and (second := readers[0]) not in reserved and second.is_aligned:
                name, output = activation_after(second.output)
                both = parameters(first, suffix="1") | parameters(second, suffix="2")
                both["activation"] = name
                fusion = Fusion(
                    linear_norm_linear, both, [Output(output, dtype)], dtype, [first, second]
                )
                yield _with_sum(fusion, norm, found)
            user = nodes.sole_user(norm.output)
            term = nodes.other_operand(user, "add", norm.output)
            if user and nodes.has_shape(term, value(norm.output).shape) and term is not norm.x:
                added = parameters(first) | {"post_residual": term}
                total = Output(user, promoted(dtype, value(term)))
                yield _with_sum(Fusion(linear_norm, added, [total], dtype, [first]), norm, found)
            yield self._ending_in(norm, found, linear_norm, parameters(first), layers=[first])

    def with_mlp_after(self, norm: Norm) -> Iterator[Fusion]:
        mlp = self._mlps.starting_with(self._linears.reading(norm.output))
        if mlp is None:
            return
        call, dtype = {"x": norm.x} | mlp_parameters(mlp) | norm.arguments(), mlp.down.dtype
        for total, found in self._sums.ending(mlp.down):
            if found.residual is norm.x and found.norm is None:
                added = call | found.arguments() | {"add_input": True}
                del added["residual"]
                yield Fusion(norm_mlp, added, [Output(total, dtype)], dtype, mlp.linears, [norm])
        alone = [Output(mlp.down.output, dtype)]
        yield Fusion(norm_mlp, call | {"add_input": False}, alone, dtype, mlp.linears, [norm])

    def with_linears_after(self, norm: Norm, *, activates: bool) -> Iterator[Fusion]:
        readers = self._linears.reading(norm.output)
        if not readers:
            return
        name, results, dtype = None, [linear.output for linear in readers], readers[0].dtype
        if len(readers) == 1 and activates:
            name, results[0] = activation_after(results[0])
        call = {
            "x": norm.x,
            "weight": [linear.weight for linear in readers],
            "bias": [linear.bias for linear in readers],
            "activation": name,
        }
        outputs = [Output(result, dtype) for result in results]
        yield Fusion(norm_linear, call | norm.arguments(), outputs, dtype, readers, [norm])
