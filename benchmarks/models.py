"""Times whole steps of real recipes, under `torch.compile` with and without freenorm's backend.

It needs a Hopper GPU, `transformers`, `peft` and `timm`. Each recipe is a process. All compile at
once, and then each is timed alone.
"""

import argparse
import multiprocessing
import os
import statistics
import traceback
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from recipes import RECIPES
from recipes.case import Case
from torch import Tensor

import freenorm
from freenorm._bench.report import Report, add_json_argument
from freenorm._bench.tables import Row, Table

ROUNDS, BURST_MICROSECONDS, PATIENCE_SECONDS = 7, 50_000, 1800
# The backend and its options, for each column.
SIDES: dict[str, tuple[str, dict[str, Any]]] = {
    "compiled": ("inductor", {}),
    "freenorm": ("freenorm", {}),
    "norms_alone": ("freenorm", {"freenorm.attention": False}),
}
TABLE = Table(
    dict.fromkeys(SIDES, "12.0f")
    | {"memory": "8.3f", "error": "7.2f"}
    | dict.fromkeys(("fused", "left"), "6.0f"),
    ("speedup", "norms_speedup"),
    """
A step of training is the forward pass, the backward pass and a fused AdamW.
compiled       torch.compile
norms_alone    freenorm's backend, with attention left to PyTorch
memory         freenorm's peak over torch.compile's
error          freenorm's distance from an fp32 run over torch.compile's, where nothing is random
fused, left    how many norms and attentions
speedup        compiled / freenorm
norms_speedup  compiled / norms_alone""",
    geometric=True,
)


class Comparison:
    def __init__(self, case: Case) -> None:
        self.case = case
        self.models: dict[str, Callable[..., Any]] = {}
        self.row: Row = {}
        for side, (backend, options) in SIDES.items():
            options = options | {"triton.cudagraphs": case.is_captured}
            self.models[side] = torch.compile(case.model, backend=backend, options=options)
            with freenorm.record_fusions() as report:
                for _ in range(1 + 2 * case.is_captured):  # A graph is recorded on a later call.
                    case.run(self.models[side])
            if side == "freenorm":
                self.report = report
                self.row |= {"fused": len(report.fused), "left": len(report.left)}
            self.release()

    def release(self) -> None:
        self.case.model.zero_grad()
        torch.cuda.empty_cache()

    def _steps(self) -> dict[str, Callable[[], None]]:
        trained = [each for each in self.case.model.parameters() if each.requires_grad]
        optimizer = torch.optim.AdamW(trained, lr=0.0, fused=True)  # The weights stay as they are.

        def step(side: str) -> None:
            self.case.run(self.models[side])
            if self.case.trains:
                optimizer.step()
                optimizer.zero_grad()

        return {side: partial(step, side) for side in SIDES}

    def details(self) -> str:
        steps, lines = self._steps(), [str(self.report)]
        for side in ("compiled", "freenorm"):
            times = _kernel_times(steps[side]).most_common(40)
            lines += [f"{side:9}{time:8.0f} us  {kernel[:150]}" for kernel, time in times]
        return "\n".join(lines)

    def time(self) -> None:
        steps = self._steps()
        count = max(2, int(BURST_MICROSECONDS / max(_microseconds(it, 2) for it in steps.values())))
        rounds = [
            {side: _microseconds(steps[side], count) for side in list(SIDES)[:: (-1) ** index]}
            for index in range(ROUNDS)
        ]
        self.row |= {side: statistics.median(each[side] for each in rounds) for side in SIDES}
        for ratio, side in (("speedup", "freenorm"), ("norms_speedup", "norms_alone")):
            self.row[ratio] = statistics.median(each["compiled"] / each[side] for each in rounds)
        peaks = {side: _peak_bytes(steps[side]) for side in ("compiled", "freenorm")}
        self.row["memory"] = peaks["freenorm"] / peaks["compiled"]

    def _values(self, model: Callable[..., Any]) -> Tensor:
        """All the gradients, or else the result."""
        self.case.model.zero_grad()
        result = self.case.run(model)
        found = [each.grad for each in self.case.model.parameters() if each.grad is not None]
        return torch.cat([each.float().flatten() for each in found or [result]])

    def check(self) -> None:
        """This leaves the model in fp32."""
        case = self.case
        ours, theirs = (self._values(self.models[side]) for side in ("freenorm", "compiled"))
        assert ours.isfinite().all()
        if case.is_random or isinstance(case.model, torch.nn.parallel.DistributedDataParallel):
            return
        self.release()
        case.model.float()
        case.autocast = False
        for name, value in case.inputs.items():
            if torch.is_tensor(value) and value.is_floating_point():
                case.inputs[name] = value.float()
        # TF32 is 8 times as exact as bf16. Set any sooner, it would make both sides compile again.
        torch.backends.cuda.matmul.allow_tf32 = ours.is_cuda
        exact = self._values(case.model)
        self.row["error"] = float((ours - exact).norm() / (theirs - exact).norm())


def _microseconds(step: Callable[[], None], count: int) -> float:
    events: list[Any] = [torch.Event(enable_timing=True) for _ in range(2)]
    step()  # It is not timed, and lets the host get ahead.
    events[0].record()
    for _ in range(count):
        step()
    events[1].record()
    events[1].synchronize()
    return float(events[0].elapsed_time(events[1])) * 1e3 / count


def _peak_bytes(step: Callable[[], None]) -> int:
    torch.cuda.reset_peak_memory_stats()
    step()
    return torch.cuda.max_memory_allocated()


def _kernel_times(step: Callable[[], None]) -> Counter[str]:
    step()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as run:
        step()
        torch.cuda.synchronize()
    times: Counter[str] = Counter()
    for event in run.events():
        if event.device_type.name == "CUDA" and not event.is_user_annotation:
            times[event.name] += event.time_range.elapsed_us()
    return times


def _work(name: str, has_details: bool, all_compiled: Any, alone: Any, results: Any) -> None:
    """Sends the recipe's row and its details, or no row and the error."""
    try:
        try:
            torch.manual_seed(0)
            with torch.device("cuda"):
                case = RECIPES[name](False)
            comparison = Comparison(case)
        finally:
            all_compiled.wait(PATIENCE_SECONDS)
        with alone:
            comparison.time()
            details = comparison.details() if has_details else ""
            comparison.check()
            comparison.release()
        results.put((name, comparison.row, details))
    except Exception:
        results.put((name, None, traceback.format_exc()))


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"of {', '.join(RECIPES)}")
    parser.add_argument("--details", action="store_true", help="list the fusions and the kernels")
    add_json_argument(parser)
    options = parser.parse_args(arguments)
    names = options.models or list(RECIPES)
    if unknown := [name for name in names if name not in RECIPES]:
        parser.error(f"MODEL is {unknown[0]!r}; expected one of {', '.join(RECIPES)}")
    report = Report("models", options.json)
    os.environ |= {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    context = multiprocessing.get_context("spawn")
    shared = context.Barrier(len(names)), context.Lock(), context.Queue()
    for name in names:
        context.Process(target=_work, args=(name, options.details, *shared), daemon=True).start()
    rows: dict[str, Row] = {}
    for _ in names:
        name, row, details = shared[2].get(timeout=PATIENCE_SECONDS)
        if row is None or options.details:
            print(f"\n{name}: {row}\n{details}", flush=True)
        rows |= {name: row} if row else {}
    report.tabulate(TABLE, {f"models/{it}": rows[it].copy for it in names if it in rows})
    if failed := [name for name in names if name not in rows]:
        parser.exit(1, f"models: {', '.join(failed)} failed\n")


if __name__ == "__main__":
    main()
