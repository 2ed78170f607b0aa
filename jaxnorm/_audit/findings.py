"""The mistakes that `audit` looks for: one rule for each kind, listed in `RULES`.

A rule takes a `Suspect`, and returns a `Mistake` or nothing. A false alarm costs more than a miss,
so a rule says nothing where a part of the norm is unknown.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import jax.numpy as jnp

from jaxnorm._audit import averages, broadcasts
from jaxnorm._audit.anatomy import Anatomy
from jaxnorm._audit.flow import COPIES, earlier, search
from jaxnorm._audit.norms import Suspect
from jaxnorm._fuse import equations
from jaxnorm._fuse.graph import Step, Value
from jaxnorm._fuse.patch import Patch
from jaxnorm._fuse.report import Finding


class Mistake(NamedTuple):
    step: Step  # whose line is shown
    message: str
    is_mended: bool = False  # by fuse, if that takes the norm


def _overflow(norm: Suspect) -> Mistake | None:
    parts = norm.anatomy
    if not parts or not parts.squares.step or parts.squares.dtype != "float16":
        return None
    if _is_bounded(parts.inputs[-1]):
        return None
    message = (
        "The squares are taken in float16, where they are infinite for a value of 256 or more. "
        "Its row then becomes zeros or NaN. Cast the input to float32 before it is squared."
    )
    return Mistake(parts.squares.step, message, is_mended=True)


def _is_bounded(x: Value) -> bool:
    """Whether it was squashed, clipped or divided by its largest value."""
    nearby = search([x], earlier, lambda value: value.kind in (*COPIES, "mul", "div"))
    names = {value.step.name for value in nearby if value.step and value.size == x.size}
    if x.kind != "mul" and names & {"tanh", "logistic", "sin", "cos", "min", "clamp"}:
        return True
    small = [value for value in nearby if value.size < x.size]
    divisors = search(small, earlier, lambda value: value.size < x.size)
    return any(value.step and value.step.name == "reduce_max" for value in divisors)


def _cancellation(norm: Suspect) -> Mistake | None:
    parts = norm.anatomy
    if not parts or not (difference := parts.difference) or not difference.step:
        return None
    before = parts.to_root[: parts.to_root.index(difference) + 1]
    halves = [value.dtype.name for value in before if value.dtype.itemsize < 4]
    if not halves:
        return None
    ratio = 16 if halves[0] == "bfloat16" else 45  # the root of 2 / eps
    message = (
        f"The variance is E[x²] - mean² in {halves[0]}, so nothing is left of it where the mean is "
        f"about {ratio} times the deviation. Cast the input to float32, or subtract the mean "
        "before squaring."
    )
    return Mistake(difference.step, message, is_mended=True)


def _epsilon(norm: Suspect) -> Mistake | None:
    if norm.epsilons is None:
        return None
    total = sum(epsilon.value for epsilon in norm.epsilons)
    for value, step, _, gain in norm.epsilons:
        if total < 0 and value < 0:
            problem = "so the result is NaN or huge where the variance is small"
            return Mistake(step, f"Epsilon is {value:.3g}, {problem}. Make it positive.")
        # Beside a sum of squares, it may be a small epsilon times their number.
        least = (gain or math.inf) if norm.row.layer == "l2_normalize" else 1
        if value >= max(least, 1):
            message = (
                f"Epsilon is {value:.3g}, so inputs of ordinary size are not normalized. Write "
                "about 1e-6. In linen, the first argument of LayerNorm and RMSNorm is epsilon, "
                "not the number of features."
            )
            return Mistake(step, message)
    parts = norm.anatomy
    if (
        _has_epsilon(norm)
        or not parts
        or parts.thresholds
        or parts.root not in norm.origins.of_data
    ):
        return None
    problem, fix = "There is no epsilon", "Add about 1e-6 under the root."
    step = norm.epsilons[-1].step if norm.epsilons else norm.step
    if norm.epsilons and step.results[0].dtype == "float16":
        problem = "There is no epsilon in float16, where a number below 3e-8 is 0"
        fix = "Take the statistics in float32, or add 1e-6 or more under the root."
    message = f"{problem}, so {_degenerate(parts)} gives NaN. {fix}"
    return Mistake(step, message, _fuses_with_epsilon(norm))


def _fuses_with_epsilon(norm: Suspect) -> bool:
    return isinstance(norm.site, Patch) and norm.site.replacement.epsilon > 0


def _has_epsilon(norm: Suspect) -> bool:
    """XLA flushes to 0 what is below the normal range of float32."""
    for epsilon in norm.epsilons or ():
        is_double = epsilon.step.results[0].dtype == "float64"
        if epsilon.value >= jnp.finfo("float64" if is_double else "float32").tiny.item():
            return True
    return False


def _degenerate(parts: Anatomy) -> str:
    return "a constant row" if parts.is_centred else "a row of zeros"


def _gradient(norm: Suspect) -> Mistake | None:
    parts = norm.anatomy
    if not parts or norm.epsilons is None or parts.may_clip or not _is_differentiated(norm, parts):
        return None
    if any(epsilon.is_inside and epsilon.value for epsilon in norm.epsilons):
        return None
    if not _has_epsilon(norm) and not parts.thresholds:  # then the value is NaN too
        return None
    message = (
        "The root is taken before anything keeps it from 0, so the input's gradient is NaN at "
        f"{_degenerate(parts)}, such as padding. Add epsilon under the root."
    )
    return Mistake(norm.step, message, _fuses_with_epsilon(norm))


def _is_differentiated(norm: Suspect, parts: Anatomy) -> bool:
    """Whether JAX's own derivative of the root may be needed."""
    if any(equations.name_of(e) in equations.WITH_OWN_DERIVATIVE for e in norm.around):
        return False
    # A power iteration multiplies its stored vector by a kernel that has no gradient.
    x = parts.inputs[-1]
    factors = search(x.operands, earlier, lambda value: value.kind in COPIES)
    if x.step and x.step.name == "dot_general" and any(v.kind == "stop_gradient" for v in factors):
        return False
    return parts.root in norm.origins.differentiable and parts.root in norm.origins.of_data


def _one_value(norm: Suspect) -> Mistake | None:
    if norm.count != 1:
        return None
    message = (
        f"Each statistic is of a single value, for an input of shape {norm.row.shape}. So the "
        "result keeps at most the input's sign. Normalize over other axes, or use a larger batch "
        "or larger groups."
    )
    return Mistake(norm.step, message)


def _axes(norm: Suspect) -> Mistake | None:
    if not norm.anatomy or not (step := broadcasts.misplaced(norm.anatomy)):
        return None
    message = (
        "A statistic is broadcast along other axes than it was taken over, so each value gets that "
        "of another row. It runs only because two axes have the same size. Pass keepdims=True."
    )
    return Mistake(step, message)


def _momentum(norm: Suspect) -> Mistake | None:
    for step, kept in averages.updates(norm):
        if 0 < kept < 0.499:
            message = (
                f"A running average gives each new batch {1 - kept:.3g} of the weight, so "
                "evaluation uses little more than the last batch's statistics. PyTorch's momentum "
                f"weighs the new batch, and that of JAX's frameworks the old average: for "
                f"PyTorch's {kept:.3g}, write {1 - kept:.3g}."
            )
            return Mistake(step, message)
    return None


RULES: dict[str, Callable[[Suspect], Mistake | None]] = {
    "overflow": _overflow,
    "cancellation": _cancellation,
    "epsilon": _epsilon,
    "gradient": _gradient,
    "one value": _one_value,
    "axes": _axes,
    "momentum": _momentum,
}


def mistakes(norm: Suspect) -> Iterator[tuple[str, Mistake]]:
    return ((kind, mistake) for kind, rule in RULES.items() if (mistake := rule(norm)))


def findings(found: Iterable[tuple[Suspect, str, Mistake]]) -> Iterator[Finding]:
    """One for all the norms that make the same kind of mistake on the same line."""
    alike = defaultdict(list)
    for norm, kind, mistake in found:
        is_mended = mistake.is_mended and norm.row.status == "fused"
        alike[kind, *norm.origins.flow.place(mistake.step), is_mended].append((norm, mistake))
    for (kind, file, line, is_mended), ((norm, mistake), *others) in alike.items():
        sentences = [mistake.message]
        sentences.append("fuse mends this." if is_mended else "fuse does not mend this.")
        if norm.row.module:
            more = f", and in {len(others)} more" if others else ""
            sentences.append(f"It is in {norm.row.module}{more}.")
        yield Finding(kind, file, line, " ".join(sentences))
