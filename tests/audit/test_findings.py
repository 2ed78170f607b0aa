"""Each finding is made where the code does go wrong, and nowhere else."""

import inspect
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from mistakes import AVERAGES, MISTAKES, SOUND, length, rms
from support import draw

import jaxnorm

sys.path.append(str(Path(__file__).parents[1] / "fuse"))
from test_fuse_frameworks import LAYERS, SHAPE

X = draw(0, (8, 8))
CASES = [(kind, name) for kind, spellings in MISTAKES.items() for name in spellings]


def kinds(function, *args):
    return [finding.kind for finding in jaxnorm.audit(function, *args).findings]


def scanned(function):
    return lambda x: lax.scan(lambda x, _: (function(x), None), x, length=2)[0]


@pytest.mark.parametrize(("kind", "name"), CASES)
@pytest.mark.pairwise(most=16)
def test_it_is_found_also_inside_jit_and_scan(kind, name):
    function = MISTAKES[kind][name]
    for wrapped in (function, jax.jit(function), scanned(function)):
        (finding,) = jaxnorm.audit(wrapped, X).findings
        assert finding.kind == kind.removeprefix("large ")
        assert Path(finding.file).parent == Path(__file__).parent and finding.line


def spread(y):
    return np.sqrt(np.mean(np.square(np.float64(y)), -1))


def keeps_the_direction(x, y):
    """As every norm over the last axis does, after centring."""
    return all(np.corrcoef(a, b)[0, 1] > 0.999 for a, b in zip(x, y, strict=True))


# Whether a function does what the finding warns of.
GOES_WRONG = {
    "overflow": lambda f: not (spread(f(X * 1000)) > 0.1).all(),
    "cancellation": lambda f: not np.allclose(spread(f(X + 50)), 1, atol=0.2),
    "epsilon": lambda f: np.isnan(f(X * 0)).all(),
    "large epsilon": lambda f: (spread(f(X)) < 0.5).all(),
    "gradient": lambda f: np.isnan(jax.jit(jax.grad(lambda x: (f(x) * X).sum()))(X * 0)).all(),
    "one value": lambda f: np.allclose(f(X), f(X[::-1]), atol=1e-3),
    "axes": lambda f: not keeps_the_direction(X, f(X)),
}


@pytest.mark.parametrize(("kind", "name"), CASES)
@pytest.mark.pairwise(most=2)
def test_the_code_does_go_wrong_and_fuse_mends_what_it_says(kind, name):
    function = MISTAKES[kind][name]
    assert GOES_WRONG[kind](function)  # under jit, XLA may skip a rounding
    report = jaxnorm.audit(function, X)
    if report.rows[0].status == "fused":
        is_mended = "fuse mends this" in report.findings[0].message
        assert GOES_WRONG[kind](jax.jit(jaxnorm.fuse(function))) != is_mended
    else:
        assert "fuse does not mend this" in report.findings[0].message


def test_a_sound_norm_goes_wrong_in_none_of_those_ways():
    function = jax.jit(lambda x: rms(x - x.mean(-1, keepdims=True)))
    assert [kind for kind, goes_wrong in GOES_WRONG.items() if goes_wrong(function)] == []


@pytest.mark.parametrize("name", AVERAGES)
@pytest.mark.pairwise(most=2)
def test_momentum(name):
    step, running = AVERAGES[name](0.1), jnp.zeros(8)
    for wrapped in (
        step,
        jax.jit(step),
        lambda s, x: lax.scan(step, s, x[None]),
        lambda *a: step(*a)[1],
    ):
        (finding,) = jaxnorm.audit(wrapped, running, X).findings
        assert finding.kind == "momentum" and "for PyTorch's 0.1, write 0.9" in finding.message
    batches = jnp.zeros((20, 8, 8)).at[-1].set(10)
    np.testing.assert_allclose(lax.scan(step, running, batches)[0], 9, 1e-5)
    assert [kinds(AVERAGES[name](w), running, X) for w in (0.0, 0.5, 0.9)] == [[]] * 3


@pytest.mark.parametrize("name", SOUND)
def test_no_false_alarm(name):
    assert kinds(SOUND[name], X) == []


# What the frameworks' own layers get. The test runs each, to show that it does go wrong.
THEIR_MISTAKES = {
    ("haiku rms", "float16"): ["overflow"],
    ("haiku batch", "bfloat16"): ["cancellation"],
    ("haiku batch", "float16"): ["overflow", "cancellation"],
    ("keras unit", "float16"): ["overflow", "epsilon"],
    ("equinox batch", "float16"): ["overflow"],
}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.pairwise(most=2)
def test_the_layers_of_the_frameworks(name, dtype, monkeypatch):
    if name.startswith("keras") and dtype == "float16":
        import keras

        policy = keras.dtype_policies.get
        to_float16 = lambda p: policy("mixed_float16" if p == "mixed_bfloat16" else p)  # noqa: E731
        monkeypatch.setattr("keras.src.dtype_policies.get", to_float16)
    params, apply = LAYERS[name][0](dtype)
    x, found = draw(0, SHAPE, dtype), THEIR_MISTAKES.get((name, dtype), [])
    assert kinds(apply, params, x) == found
    for kind in found:
        hard = {"overflow": x * 1000, "cancellation": x + 60, "epsilon": x * 0}[kind]
        y, usual = (np.float64(jax.tree.leaves(apply(params, a))[0]) for a in (hard, x))
        assert not np.allclose(y, usual, atol=0.3)


def test_a_finding_has_the_line_of_the_mistake_and_is_printed_once():
    def block(x):
        squares = x * x
        return x * lax.rsqrt(squares.mean(-1, keepdims=True) + 1e-6)

    report = jaxnorm.audit(lambda x: block(block(x)), X.astype("float16"))
    (finding,) = report.findings
    assert (finding.file, finding.line) == (__file__, inspect.getsourcelines(block)[1] + 1)
    assert f"2 of 2 fused\n\ntest_findings.py:{finding.line}: overflow: The" in str(report)


def test_a_training_step_has_the_findings_of_its_loss():
    step = jax.grad(lambda x: jnp.sin(jax.checkpoint(lambda x: x / (length(x) + 1e-6))(x)).sum())
    assert kinds(lambda x: step(x), X) == ["gradient"]
