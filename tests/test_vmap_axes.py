"""Statistics that span the named axis of a `vmap`."""

from functools import partial

import jax
import jax.numpy as jnp
import pytest
from jax import P
from support import assert_close, draw, with_grads

import jaxnorm

X, DY = draw(0, (4, 2, 3, 8), mean=1.0), draw(1, (4, 2, 3, 8))
SCALE, SCALES = draw(2, (8,), mean=1.0), draw(3, (4, 8), mean=1.0)
MASK = (jnp.arange(24) % 5 > 0).reshape(4, 2, 3, 1)


def ours(x, scale, mask=None, axis_name="i"):
    start = jaxnorm.init_stats(8)
    options = dict(training=True, momentum=0.0, mask=mask, axis_name=axis_name)
    y, stats = jaxnorm.batch_norm(x, scale, None, start, **options)
    return y, stats.var


def plain(x, scale, mask=None, axis_name="i"):
    valid = jnp.broadcast_to(True if mask is None else mask, x.shape)

    def total(values):
        return jax.lax.psum(jnp.where(valid, values, 0).reshape(-1, 8).sum(0), axis_name)

    size = total(jnp.ones_like(x))
    centred = x - total(x) / size
    var = total(centred**2) / size
    return centred * jax.lax.rsqrt(var + 1e-5) * scale, var


def named(layer, in_axes=(0, None)):
    return jax.vmap(layer, in_axes, (0, None), axis_name="i")


def on_devices(layer):
    mesh = jax.make_mesh((2,), ("d",), (jax.sharding.AxisType.Auto,))
    mapped = named(partial(layer, axis_name=("i", "d")))
    specs = dict(in_specs=(P("d"), P()), out_specs=(P("d"), P()))
    return jax.shard_map(mapped, mesh=mesh, check_vma=False, **specs)  # or JAX refuses psum over i


MAPPINGS = {
    "alone": named,
    "through jit": lambda f: named(jax.jit(f)),
    "masked": lambda f: lambda x, scale: named(f, (0, None, 0))(x, scale, MASK),
    "a scale each": lambda f: lambda x, scale: named(f, (0, 0))(x, scale * SCALES),
    "one x for all": lambda f: lambda x, scale: named(f, (None, 0))(x[0], scale * SCALES),
    "around another": lambda f: named(jax.vmap(f, (0, None))),
    "within another": lambda f: jax.vmap(named(f), (0, None)),
    "with devices": on_devices,
}


@pytest.mark.parametrize("name", MAPPINGS)
def test_gradient_around_the_vmap(name, kernels):
    def results(layer):
        def step(x, scale):
            y, pull, var = jax.vjp(MAPPINGS[name](layer), x, scale, has_aux=True)
            return y, var, pull(DY)

        return jax.jit(step)(X, SCALE)

    assert_close(results(ours), results(plain))


def test_gradient_within_the_vmap(kernels):
    def results(layer):
        grad = jax.grad(lambda x, scale, dy: jnp.vdot(layer(x, scale)[0], dy), (0, 1))
        return jax.jit(jax.vmap(grad, (0, None, 0), axis_name="i"))(X, SCALE, DY)

    assert_close(results(ours), results(plain))


def test_a_vmap_over_an_axis_that_an_explicit_mesh_splits():
    def results(layer, x):
        return jax.jit(jax.grad(lambda *args: jnp.sin(named(layer)(*args)[0]).sum(), (0, 1)))(
            x, SCALE
        )

    expected = results(plain, X)
    with jax.set_mesh(jax.make_mesh((2,), ("d",), (jax.sharding.AxisType.Explicit,))):
        assert_close(results(ours, jax.device_put(X, P("d"))), expected, floor=1)


def test_renorm_with_limits_for_each_member(kernels):
    def layer(x, rmax):
        stats = jaxnorm.RunningStats(jnp.zeros(8), jnp.full(8, 0.01), jnp.int32(0))
        options = dict(training=True, rmax=rmax, dmax=0.0, axis_name="i")
        return jaxnorm.batch_renorm(x, SCALE, None, stats, **options)[0]

    limits = jnp.array([1.0, 2.0, 3.0, 4.0])  # the ratio of deviations is above them all
    y = jax.jit(jax.vmap(layer, axis_name="i"))(X, limits)
    assert_close(y, named(plain)(X, SCALE)[0] * limits[:, None, None, None])


def test_it_is_one_call_of_a_kernel_in_each_direction(kernels):
    step = jax.value_and_grad(lambda x, scale: jnp.vdot(named(ours)(x, scale)[0], DY), (0, 1))
    assert [choice.backend for choice in jaxnorm.explain(step, X, SCALE)] == ["cpu"]
    assert jax.jit(step).lower(X, SCALE).as_text().count("custom_call @jaxnorm") == 2


def across_vmap(x, names="i"):
    def one(x):
        return jaxnorm.batch_norm(
            x, None, None, jaxnorm.init_stats(6), training=True, axis_name=names
        )

    return jax.vmap(one, axis_name="i")(x)[0]


@pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
def test_a_named_vmap_on_a_mesh(backend):
    x, dy = draw(0, (4, 2, 6)), draw(1, (4, 2, 6))
    expected = with_grads(lambda x: jax.nn.standardize(x, (0, 1), epsilon=1e-5), dy, x)
    in_shards = jax.shard_map(
        lambda x: across_vmap(x, ("i", "d")), in_specs=jax.P("d"), out_specs=jax.P("d")
    )
    with jax.set_mesh(jax.make_mesh((2,), ("d",), devices=jax.devices()[:2])):
        x, dy = jax.device_put((x, dy), jax.P("d"))
        for layer in (across_vmap, in_shards):
            assert_close(with_grads(layer, dy, x), expected, floor=1)


def test_a_named_vmap_of_size_zero(backend):
    assert jax.jit(across_vmap)(draw(0, (0, 2, 6))).shape == (0, 2, 6)


def test_an_ensemble_on_one_input_shares_its_statistics_and_its_total(backend):
    x, scales = draw(0, (5, 6)), draw(1, (3, 6))

    def member(scale):
        y, total = jaxnorm.add_rms_norm(x, x, scale)
        z, stats = jaxnorm.batch_norm(x, scale, None, jaxnorm.init_stats(6), training=True)
        return y + z, (total, stats)

    y, shared = jax.jit(jax.vmap(member, out_axes=(0, None)))(scales)
    assert_close((y[2], shared), jax.jit(member)(scales[2]))
    assert_close(shared[1].mean, 0.01 * x.mean(0))
