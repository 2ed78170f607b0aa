"""Runs the checks and the timings, and says what follows from them."""

import statistics

from jaxnorm._check import accuracy, speed
from jaxnorm._check.accuracy import Faults
from jaxnorm._check.speed import Times
from jaxnorm._check.steps import first_line

_WORTH_A_SETTING = 1.05  # a smaller gain may be noise
_SETTINGS = {
    "cpu": "Keep the default, which takes the cpu kernels.",
    "gpu": 'Use jaxnorm.use_backend("gpu", fallback=True).',
    "xla": "Use the xla backend: JAXNORM_BACKEND=xla.",
}


def _advice(faults: dict[str, Faults], results: list[Times]) -> str:
    sound = [name for name, found in faults.items() if not found.wrong and not found.broken]
    if "xla" not in sound:
        return "Do not use jaxnorm on this machine, since every backend falls back to xla."

    def gain(backend: str, over: str) -> float:
        ratios = [times[over] / times[backend] for times in results if backend in times]
        return statistics.geometric_mean(ratios or [1])

    best = max(sound, key=lambda backend: gain(backend, "xla"))
    best = best if gain(best, "xla") >= _WORTH_A_SETTING else "xla"
    setting = _SETTINGS[best]
    if best == "xla" and "cpu" not in faults:
        setting = "Keep the default, which takes the xla backend here."
    return f"{setting} Its layers are {gain(best, 'Flax'):.2f} times as fast as Flax's."


def run(backends: list[str]) -> int:
    """The exit status: 1 after a wrong result, or if the check cannot finish, and otherwise 0."""
    faults = {backend: Faults() for backend in ("xla", "autodiff", *backends)}
    candidates = {backend: faults[backend] for backend in backends}  # autodiff is not for speed
    results: list[Times] = []
    ended = None
    try:
        # The kernels come last, since one that faults the device ends the check.
        for group in (list(faults)[:2], list(faults)[2:]):
            if group:
                accuracy.check({backend: faults[backend] for backend in group})
        results.extend(speed.measure(candidates))
    except Exception as error:  # a driver, which may raise anything
        ended = first_line(error)
    wrong = [line for found in faults.values() for line in found.wrong]
    broken = [line for found in faults.values() for line in found.broken]
    print()
    for label, lines in (("WRONG", wrong), ("FAILED", broken)):
        for line in lines:
            print(f"{label}: {line}")
    if ended:
        state = "some results are WRONG" if wrong else "the results above are right"
        print(f"Verdict: {state}, but the check ended early, as the device failed ({ended}).")
        return 1
    state = "some results are WRONG" if wrong else "all results are right"
    failures = f", and {len(broken)} calls failed to compile or to run" if broken else ""
    print(f"Verdict: {state}{failures}. {_advice(candidates, results)}")
    return int(bool(wrong or faults["xla"].broken))
