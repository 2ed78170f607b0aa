"""Each layer's values and gradients, against float64."""

from dataclasses import dataclass, field

import jax.numpy as jnp
import numpy as np

from jaxnorm._check.cases import CASES, Case
from jaxnorm._check.steps import NotServed, check_device, compile_step, first_line

# Of the largest value of a result in this dtype.
_TOLERANCE = {"float32": 1e-4, "bfloat16": 8e-3, "float16": 1e-3}
_RESULTS = ("y", "dx", "dscale", "dbias")


@dataclass
class Faults:
    """What went wrong on one backend, in lines for the report."""

    wrong: list[str] = field(default_factory=list)
    broken: list[str] = field(default_factory=list)  # failed to compile or to run


def _errors(case: Case, dtype: str, backend: str) -> dict[str, tuple[float, float]]:
    """For each result, its error and the most that is allowed."""
    normal = np.random.default_rng(0).normal
    arrays = [jnp.asarray(normal(mean, 1, case.shape).astype(jnp.dtype(dtype))) for mean in (0, 1)]
    for mean in (1, 0) if case.has_parameters else ():
        arrays.append(jnp.asarray(normal(mean, 0.5, case.shape[-1]).astype("float32")))
    results = compile_step(case.layer, backend, arrays)(*arrays)
    expected = case.exact(*(np.asarray(array).astype("float64") for array in arrays))
    errors = {}
    for name, got, want in zip(_RESULTS, results, expected, strict=False):
        error = np.abs(np.asarray(got).astype("float64") - want).max() / np.abs(want).max()
        errors[name] = float(error), _TOLERANCE[got.dtype.name]
    return errors


def _cell(case: Case, backend: str, faults: Faults) -> str:
    cells = []
    for dtype in _TOLERANCE:
        where = f"{case.name} of {dtype}{list(case.shape)} on the {backend} backend"
        try:
            errors = _errors(case, dtype, backend)
        except NotServed:
            cells.append("-")
        except Exception as error:  # a compiler or a driver, which may raise anything
            faults.broken.append(f"{where}: {first_line(error)}")
            check_device()
            cells.append("FAILED")
        else:
            wrong = [f"{n} is off by {e:.1e}" for n, (e, most) in errors.items() if not e <= most]
            if wrong:
                faults.wrong.append(f"{where}: {', '.join(wrong)}")
            cells.append("WRONG" if wrong else f"{max(e for e, _ in errors.values()):.0e}")
    return " / ".join(cells)


def check(faults: dict[str, Faults]) -> None:
    """Checks the backends that `faults` names, and prints a table as it goes."""
    backends = list(faults)
    dtypes = " / ".join(_TOLERANCE)
    print(f"\nLargest error in values and gradients, in {dtypes}. A dash: no kernel.\n")
    print("| Layer | Shape |", " | ".join(backends), "|\n|---|---|" + "---|" * len(backends))
    for case in CASES:
        cells = [_cell(case, backend, faults[backend]) for backend in backends]
        print(f"| {case.name} | {case.shape} |", " | ".join(cells), "|", flush=True)
