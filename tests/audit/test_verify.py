"""`verify` measures each norm on the data that reaches it."""

import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from jax import lax
from mistakes import length, mean, one_pass, rms
from support import draw

import jaxnorm
from jaxnorm._fuse.checker import Checker

X = draw(0, (8, 64))


def test_flaxs_variance_fails_at_a_large_mean_and_passes_on_ordinary_data():
    layer = nn.LayerNorm()
    variables = {"params": {"scale": jnp.ones(64), "bias": jnp.zeros(64)}}
    good, bad = (jaxnorm.verify(layer.apply, variables, x) for x in (X, X + 1000))
    assert not good.findings and max(good.rows[0].error, good.rows[0].fused_error) < 1e-6
    (row,), (finding,) = bad.rows, bad.findings
    x = np.float64(X + 1000)
    exact = (x - mean(x)) / np.sqrt(x.var(-1, keepdims=True) + 1e-6)
    error = np.abs(jax.jit(layer.apply)(variables, X + 1000) - exact).max() / np.abs(exact).max()
    assert 0.01 < error / 2 < row.error < 8 * error and row.fused_error < 1e-4
    assert finding.kind == "inaccurate" and "use_fast_variance=False" in finding.message
    assert "fuse mends this" in finding.message and "fused error" in str(bad)


def shifted(x, shift):
    return one_pass(x + shift)


def in_a_scan(x, shift):
    """Only the carry of the last step has the shift."""
    step = lambda total, s: (total + s, shifted(x, total))  # noqa: E731
    return lax.scan(step, 0.0, jnp.array([0, shift]), reverse=True)[1]


def in_a_while_loop(x, shift):
    step = lambda c: (c[0] + 1, shifted(x, shift * (c[0] == 1)))  # noqa: E731
    return lax.while_loop(lambda c: c[0] < 3, step, (0, x))[1]


def on_one_shard(x, shift):
    def across(x):
        x = x + shift * lax.axis_index("i")
        return one_pass(x) + x * lax.rsqrt(lax.pmean(mean(x * x, 0), "i") + 1e-6)

    mesh = jax.make_mesh((2,), ("i",), axis_types=(jax.sharding.AxisType.Auto,))
    return jax.shard_map(across, mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P("i"))(x)


PLACES = {
    "scan": in_a_scan,
    "while": in_a_while_loop,
    "cond": lambda x, s: lax.cond(s >= 0, shifted, lambda x, s: x, x, s),
    "after a scan": lambda x, s: one_pass(lax.scan(lambda c, r: (c + s, rms(r) + c), 0.0, x)[1]),
    "jit and remat": jax.jit(jax.checkpoint(shifted)),
    "shard_map": on_one_shard,
    "kept": lambda x, s: (x + s) * lax.rsqrt(mean((x + s) ** 2) - mean(x + s) ** 2 + 1e-5),
    "differentiated": jax.grad(lambda x, s: jnp.sin(shifted(x, s)).sum()),
}


@pytest.mark.parametrize("name", PLACES)
@pytest.mark.pairwise(most=1)
def test_it_takes_the_real_inputs(name):
    good, bad = (jaxnorm.verify(PLACES[name], X, jnp.float32(shift)) for shift in (0, 1000))
    assert not good.findings and all(0 < row.error < 1e-5 for row in good.rows)
    assert [finding.kind for finding in bad.findings] == ["inaccurate"]
    assert all((row.fused_error is None) == (row.status == "kept") for row in bad.rows)


def test_a_branch_that_does_not_run_has_no_error():
    (row,) = jaxnorm.verify(PLACES["cond"], X, jnp.float32(-1)).rows
    assert row.error is None and row.fused_error is None


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.exhaustive
def test_rounding_is_no_finding_even_at_the_kink_of_a_relu(dtype):
    def function(x, b):
        return jax.nn.relu(rms(x.astype("float32")).astype(dtype) + b), jax.nn.relu(rms(x / 8) + b)

    report = jaxnorm.verify(function, draw(0, (256, 64), dtype), draw(1, (64,), dtype))
    assert "inaccurate" not in [finding.kind for finding in report.findings]
    assert all(1e-4 < row.error < 0.1 for row in report.rows)


@pytest.mark.exhaustive
def test_a_gradient_that_nearly_vanishes_is_no_finding():
    assert not jaxnorm.verify(lambda x: rms(x - mean(x)), X[:, :2] * 10).findings


def test_it_holds_one_float64_copy_at_a_time(monkeypatch):
    copies, exact = [], Checker.exact

    def watched(self, *args):
        assert not any(copy() is not None for copy in copies)
        results = exact(self, *args)
        copies.extend(map(weakref.ref, results.values + results.gradients))
        return results

    monkeypatch.setattr(Checker, "exact", watched)
    jaxnorm.verify(lambda x: lax.scan(lambda x, _: (rms(rms(x) ** 2), None), x, length=2), X)
    assert len(copies) == 8


def test_it_changes_no_state():
    x, counter = X + 0, jax.new_ref(jnp.zeros(()))

    def function(x):
        counter[...] += 1
        return jax.jit(jnp.sin, donate_argnums=0)(x) / length(X)

    jaxnorm.verify(function, x)
    assert counter[...] == 0 and not x.is_deleted()


def test_it_needs_real_arrays():
    with pytest.raises(TypeError, match=r"needs real arrays.*use audit"):
        jaxnorm.verify(rms, jax.ShapeDtypeStruct((2, 4), "float32"))
