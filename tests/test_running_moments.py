"""`RunningMoments` and its four functions, against float64 NumPy."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from support import assert_close, draw

import jaxnorm

X = draw(0, (4, 16, 3), mean=5.0, spread=2.0)
VALID = np.arange(16) < np.array([[16], [0], [3], [9]])
START = jaxnorm.init_moments(jnp.zeros(3))
update = jax.jit(jaxnorm.update_moments)


def exact(values):
    values = np.asarray(values, np.float64).reshape(-1, 3)
    return values.mean(0), values.var(0), float(len(values))


def test_batches_of_any_shape_pool_as_one():
    moments = START
    for batch in (X[0, 0], X[0, 1:], X[1:]):
        moments = update(moments, batch)
    assert_close(moments[:3], exact(X))
    assert_close(pickle.loads(pickle.dumps(moments)), moments, tolerance=0)


def test_a_stream_of_1e10_values_that_shifts_halfway():
    """The two batches' moments are loop constants, so XLA need not read 1e10 values."""
    size, steps = 10_000, 1_000_000
    batches = [draw(seed, (size,), mean=mean) for seed, mean in [(1, 100.0), (2, 103.0)]]

    @jax.jit
    def run(moments):
        for batch in batches:
            step = lambda _, moments, batch=batch: jaxnorm.update_moments(moments, batch)  # noqa: E731
            moments = jax.lax.fori_loop(0, steps // 2, step, moments)
        return moments

    with jaxnorm.use_backend("xla"):
        end = run(jaxnorm.init_moments(0.0))
    values = np.concatenate(batches, dtype=np.float64)
    assert int(end.count) + int(end.count_remainder) == 10**10
    assert abs(end.mean - values.mean()) < 1e-4 * values.std()
    assert abs(end.var - values.var()) < 1e-4 * values.std()


@pytest.mark.parametrize("mapping", ["vmap", "shard_map"])
def test_uneven_shards_of_a_tree_pool_as_one_batch(mapping):
    batch = {"x": jnp.where(VALID[..., None], X, np.nan), "level": jnp.ones(VALID.shape, int)}
    start = jaxnorm.init_moments({"x": jnp.zeros(3), "level": 0})

    def shard(batch, mask):
        return jaxnorm.update_moments(start, batch, mask=mask, axis_name="i")

    if mapping == "vmap":
        pooled = jax.vmap(shard, out_axes=None, axis_name="i")
    else:
        mesh = jax.make_mesh((min(4, jax.device_count()),), ("i",), (jax.sharding.AxisType.Auto,))
        pooled = jax.shard_map(shard, mesh=mesh, in_specs=P("i"), out_specs=P())
    got = jax.jit(pooled)(batch, VALID)
    assert_close((got.mean["x"], got.var["x"], got.count), exact(X[VALID]))
    assert jaxnorm.standardize(batch, got)["level"] is batch["level"]


@pytest.mark.parametrize(
    ("batch", "mask"),
    [
        (X[:0], None),
        (X, np.zeros((4, 16), bool)),
        (X.at[1, 2, 0].set(np.nan), None),
        (X.at[1, 2, 0].set(np.inf), None),
        (X * 1e30, None),
    ],
    ids=["empty", "padding", "nan", "inf", "overflow"],
)
def test_on_request_a_bad_batch_changes_nothing(batch, mask):
    for moments in (START, update(START, X)):
        after = jaxnorm.update_moments(moments, batch, mask=mask, nonfinite="batch")
        assert_close(after, moments, tolerance=0)


def test_standardize_and_its_inverse():
    moments, (mean, var, _) = update(START, X), exact(X)
    y = (np.asarray(X, np.float64) - mean) / np.sqrt(var + 0.5)
    assert_close(jaxnorm.standardize(X, moments, epsilon=0.5), y)
    assert_close(jaxnorm.standardize(X, moments, epsilon=0.5, clip=1), y.clip(-1, 1))
    assert_close(jaxnorm.unstandardize(y.astype("float32"), moments, epsilon=0.5), X)
    assert jaxnorm.standardize(X.astype("bfloat16"), moments).dtype == jnp.bfloat16


def test_the_moments_carry_no_gradient():
    grad = jax.grad(lambda x: jaxnorm.standardize(x, update(START, x)).sum())(X)
    assert_close(grad, np.broadcast_to(exact(X)[1] ** -0.5, X.shape))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jaxnorm.update_moments(START, X[..., :2]), r"must end in \(3,\)"),
        (lambda: jaxnorm.update_moments(START, {"x": X}), "has the structure"),
        (lambda: jaxnorm.update_moments(X, START), "must be a RunningMoments"),
        (lambda: jaxnorm.update_moments(START, X, mask=X > 0), "whole examples"),
        (lambda: jaxnorm.update_moments(jaxnorm.init_moments(0), X), "example was an integer"),
        (lambda: update(jaxnorm.init_moments([0.0, 0.0]), [X, X[0]]), "share one count"),
        (lambda: jaxnorm.standardize(X, START, clip=-1), "clip"),
        (lambda: jaxnorm.init_moments(1j), "must be real"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_moments_from_elsewhere_continue_exactly():
    mean, var, count = np.array([1e4 + 1e-4, 2.0]), np.array([1.0, 0.0]), 2**40 + 1
    moments = jaxnorm.make_moments({"a": mean, "b": None}, {"a": var, "b": None}, count)
    assert int(moments.count) + int(moments.count_remainder) == count
    wide = np.float64(moments.mean["a"]) + np.float64(moments.mean_remainder["a"])
    np.testing.assert_allclose(wide, mean, rtol=1e-13)
    fresh = jaxnorm.init_moments({"a": jnp.zeros(2), "b": None})
    assert jax.tree.map(jax.typeof, moments) == jax.tree.map(jax.typeof, fresh)

    first, second = np.float64(draw(0, (5, 2))), draw(1, (3, 2))
    start = jax.jit(jaxnorm.make_moments)(first.mean(0), first.var(0), 5)
    both, after = np.concatenate([first, second]), jax.jit(jaxnorm.update_moments)(start, second)
    assert_close((after.mean, after.var, after.count), (both.mean(0), both.var(0), 8.0))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (({"a": 0.0}, {"a": -1.0}, 1), r"var\['a'\] is -1.0"),
        ((np.nan, 1.0, 1), "mean is nan"),
        ((np.zeros(2), np.ones(3), 1), r"moments.var has shape \(3,\)"),
        ((0.0, 1.0, np.ones(2)), "moments.count has shape"),
        ((0.0, 1.0, "many"), "count has dtype"),
    ],
)
def test_bad_moments_from_elsewhere(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jaxnorm.make_moments(*arguments)


def test_without_centring_only_the_deviation_applies():
    moments, x = jaxnorm.make_moments(10.0, 4.0, 3), jnp.array([-2.0, 100.0])
    assert_close(jaxnorm.standardize(x, moments, center=False, clip=5), np.array([-1.0, 5.0]))
    assert_close(jaxnorm.unstandardize(x, moments, center=False), np.array([-4.0, 200.0]))


def test_a_part_that_is_left_out_passes_through():
    rest = {"pixels": jnp.full((7, 2), np.nan), "task": "walk"}
    batch = {"state": jnp.array([1.0, 5.0]), "rest": rest}
    moments = jaxnorm.update_moments(jaxnorm.init_moments({"state": 0.0, "rest": None}), batch)
    result = jaxnorm.standardize(batch, moments)
    assert result["rest"] is rest
    assert_close(result["state"], np.array([-1.0, 1.0]))


def test_only_the_examples_that_are_not_finite_are_left_out(backend):
    a, b, mask = np.array(draw(0, (2, 4, 3))), np.array(draw(1, (2, 4))), np.ones((2, 4), bool)
    a[0, 1, 2], b[1, 3], mask[1, 0] = np.nan, np.inf, False
    kept = mask & np.isfinite(a).all(-1) & np.isfinite(b)

    @jax.jit
    def absorb(batch, mask):
        start = jaxnorm.init_moments([jnp.zeros(3), 0.0])
        return jaxnorm.update_moments(start, batch, mask=mask, axis_name="i", nonfinite="example")

    moments = jax.vmap(absorb, out_axes=None, axis_name="i")([a, b], mask)
    expected = [[f(np.float64(leaf[kept]), 0) for leaf in (a, b)] for f in (np.mean, np.var)]
    assert_close([moments.mean, moments.var, moments.count], [*expected, 5.0])
    with pytest.raises(ValueError, match="nonfinite is 'row'"):
        jaxnorm.update_moments(moments, [a, b], nonfinite="row")


def test_a_step_that_takes_state_can_be_exported_and_serialized():
    def step(moments, stats, x):
        call = dict(training=True, virtual_batch_size=4)
        return jaxnorm.update_moments(moments, x), jaxnorm.batch_norm(x, None, None, stats, **call)

    state = START, jaxnorm.init_stats(3)
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("4*b, 3"), "float32")
    stored = jax.export.export(jax.jit(step))(*state, shape).serialize()
    assert_close(jax.export.deserialize(stored).call(*state, X[0]), step(*state, X[0]))
