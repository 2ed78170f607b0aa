"""Random norms are fused, no random fault in one is fused away, and the checks notice a fault."""

from collections import Counter
from dataclasses import replace

import jax
import pytest
from patch_checks import check_patch
from random_programs import Writer, outcome
from spellings import NORMS
from support import draw

import jaxnorm
from jaxnorm._fuse import checker, replacement

pytestmark = pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")


@pytest.mark.parametrize(
    "seeds", [range(6, 12), pytest.param(range(12, 66), marks=pytest.mark.exhaustive)], ids=str
)
def test_random_programs(seeds):
    counts = Counter(map(outcome, seeds))
    assert counts["whole", "fused"] > 0.4 * len(seeds) and counts["spoiled", "kept"] >= 1


def with_steeper_gradient(function):
    def steeper(*args):
        y, *others = results = function(*args)
        return type(results)([y + 0.002 * (y - jax.lax.stop_gradient(y)), *others])

    return steeper


def test_a_gradient_that_is_off_by_a_little_is_caught_in_a_program(monkeypatch):
    seed = next(seed for seed in range(0, 100, 2) if Writer(seed).dtype == "float32")
    fuse = jaxnorm.fuse
    monkeypatch.setattr(jaxnorm, "fuse", lambda function: with_steeper_gradient(fuse(function)))
    with pytest.raises(AssertionError, match="a gradient"):
        outcome(seed)


def test_the_checker_catches_a_gradient_and_a_policy(patches, monkeypatch):
    x, w = draw(0, (4, 8, 8)), draw(1, 8)
    jax.eval_shape(jaxnorm.fuse(NORMS["where"][0]), x, w, w, x)
    (patch,) = patches
    for policy in ("layer", "floored"):
        with pytest.raises(AssertionError, match="value=inf"):
            check_patch(replace(patch, replacement=replace(patch.replacement, policy=policy)), {})
    with (
        monkeypatch.context() as planted,
        pytest.raises(AssertionError, match=r"gradient=0\.00[12]"),
    ):
        planted.setattr(
            checker, "on_plain_arrays", with_steeper_gradient(replacement.on_plain_arrays)
        )
        check_patch(patch, {})
