"""Fits the cost model's parameters to collect.py's timings, and writes them into their header.

One set of parameters serves all the GPUs. It needs no GPU, and takes no account of the values that
the header had.
"""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from model import HEADER, Parameter, Timings, Vector, build_library, read_parameters, write_values
from objective import Objective

TIMINGS = Path(__file__).parent / "timings"
STEPS = 80
PULL = 2e-5  # Draws a parameter that the timings leave free to the middle of its range.
DIGITS = 3


def values_at(position: Vector, parameters: Sequence[Parameter]) -> Vector:
    """Maps any real numbers into the parameters' ranges, and zero to their geometric middles."""
    least, most = np.array([(each.least, each.most) for each in parameters]).T
    values: Vector = least * (most / least) ** ((1 + np.tanh(position)) / 2)
    return values


def minimize(objective: Objective, log_estimates: Callable[[Vector], Vector], size: int) -> Vector:
    """The Levenberg-Marquardt method, with a Jacobian from finite differences."""
    nudge, identity = 1e-5, np.eye(size)

    def total(position: Vector) -> float:
        return objective(log_estimates(position)).value + PULL * float(position @ position)

    position, damping = np.zeros(size), 1e-2
    for _ in range(STEPS):
        here = log_estimates(position)
        jacobian = np.array([log_estimates(position + nudge * unit) - here for unit in identity])
        jacobian /= nudge
        loss, to_beat = objective(here), total(position)
        gradient = jacobian @ loss.slopes + 2 * PULL * position
        curvature = jacobian * loss.curvatures @ jacobian.T + 2 * PULL * identity
        while (
            total(step := position - np.linalg.solve(curvature + damping * identity, gradient))
            > to_beat
        ):
            damping *= 4
        position, damping = step, damping / 3
    return position


def fit(files: Sequence[Timings], parameters: Sequence[Parameter]) -> Vector:
    """The values that suit the calls which are not held out."""
    rows = np.concatenate([file.rows for file in files])
    is_fitted = rows["is_held_out"] == 0
    calls = np.cumsum(np.diff(rows["call"], prepend=-1) != 0)
    objective = Objective(calls[is_fitted], rows["cycles"][is_fitted])

    def log_estimates(position: Vector) -> Vector:
        values = values_at(position, parameters)
        cycles: Vector = np.concatenate([file.estimates(values) for file in files])[is_fitted]
        return np.log(cycles, out=cycles)

    values = values_at(minimize(objective, log_estimates, len(parameters)), parameters)
    return np.array([float(f"{value:.{DIGITS}g}") for value in values])


def summary(file: Timings, values: Vector) -> str:
    regret = file.held_out_regret(values)
    errors = np.abs(file.estimates(values) / file.rows["cycles"] - 1)[file.rows["is_held_out"] == 1]
    return (
        f"{regret.calls} held-out calls. Regret: mean {regret.mean:.2%}, 95th percentile "
        f"{regret.percentile_95:.2%}, worst {regret.worst:.1%}. Median error of an estimate: "
        f"{np.median(errors):.1%}. Timings of ways that the planner lacks: {file.left_out}."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, default=sorted(TIMINGS.glob("*.csv")))
    paths = parser.parse_args().files
    library = build_library()
    files = [Timings(library, path) for path in paths]
    values = fit(files, read_parameters(HEADER))
    write_values(HEADER, values)
    for path, file in zip(paths, files, strict=True):
        print(f"{path.name}: {summary(file, values)}")


if __name__ == "__main__":
    main()
