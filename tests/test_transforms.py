"""Layer by transform by backend, against plain jax.numpy."""

import functools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.test_util import check_grads
from plain import FAMILY, OURS, PLAIN, STATS, inputs, loss, renorm_correction, value_and_grads
from support import assert_close, draw

import jaxnorm

pytestmark = pytest.mark.pairwise(most=1)

every_layer = pytest.mark.parametrize("name", OURS)
custom_backends = pytest.mark.parametrize("backend", ["cpu", "xla"], indirect=True)


def penalty(function):
    """The squared norm of a scalar function's gradients: one more order of reverse mode."""
    return lambda *args: sum(jnp.sum(g * g) for g in jax.grad(function, (0, 1, 2))(*args))


def first_order(layer, x, scale, bias):
    return value_and_grads(layer)(x, scale, bias)


def third_order(layer, x, scale, bias):
    return jax.value_and_grad(penalty(penalty(loss(layer))), (0, 1, 2))(x, scale, bias)


def hessian(layer, x, scale, bias):
    return jax.hessian(loss(layer), (0, 1))(x, scale, bias)


def hessian_vector_through_scan_and_remat(layer, *args):
    def twice(x, scale, bias):
        step = jax.checkpoint(lambda x, _: (x + layer(x, scale, bias) / 4, None))
        return lax.scan(step, x, length=2)[0]

    return jax.jvp(jax.grad(loss(twice), (0, 1, 2)), args, jax.tree.map(jnp.cos, args))


def mapped(layer, x, scale, bias):
    """Per-example gradients, an ensemble, and a gradient through two nested maps."""
    xs, scales = jnp.stack([x, x * x, jnp.cos(x)], axis=1), jnp.stack([scale, -scale, bias])
    nested = jax.vmap(jax.vmap(layer, (1, None, None)), (None, 0, None))
    return (
        jax.vmap(value_and_grads(layer), (1, None, None))(xs, scale, bias),
        jax.vmap(value_and_grads(layer), (None, 0, None))(x, scales, bias),
        value_and_grads(nested)(xs, scales, bias),
    )


@functools.cache
def expected(transform, name):
    with jax.enable_x64():
        return jax.device_get(jax.jit(partial(transform, PLAIN[name]))(*inputs(dtype="float64")))


@every_layer
@custom_backends
@pytest.mark.parametrize(
    "transform", [third_order, hessian, hessian_vector_through_scan_and_remat, mapped]
)
@pytest.mark.pairwise(most=4)
def test_transform(transform, name, backend, x64):
    actual = jax.jit(partial(transform, OURS[name]))(*inputs(dtype="float64"))
    assert_close(actual, expected(transform, name), 1e-9)


@every_layer
@pytest.mark.pairwise(most=3)
def test_eager_and_donated_under_strict_promotion(name, backend):
    want = expected(first_order, name)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        assert_close(first_order(OURS[name], *inputs()), want)
        assert_close(jax.jit(partial(first_order, OURS[name]), donate_argnums=0)(*inputs()), want)


@every_layer
@pytest.mark.pairwise
def test_half_precision_under_strict_promotion(name, backend):
    x, scale, bias = inputs()
    options = [{}] if name == "lrn" else [{}, {"mask": x[..., :1] > 0, "skip": x}]
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        for option in options:
            step = value_and_grads(partial(OURS[name], **option))
            value, grads = jax.eval_shape(step, x.astype("bfloat16"), scale, bias)
            assert [a.dtype.name for a in (value, *grads)] == ["bfloat16"] * 2 + ["float32"] * 2


def test_without_jit(backend):
    with jax.disable_jit():
        assert_close(first_order(OURS["layer"], *inputs()), expected(first_order, "layer"))


@every_layer
@pytest.mark.pairwise
def test_kernels_survive_vmap(name, kernels):
    choices = jaxnorm.explain(partial(mapped, OURS[name]), *inputs())
    assert [choice.backend for choice in choices] == ["cpu"] * 3


def test_vmap_over_state_and_limits(backend):
    x, scale, bias = inputs()

    def step(stats, momentum, rmax):
        options = dict(training=True, momentum=momentum, rmax=rmax, dmax=rmax)
        return jaxnorm.batch_renorm(x, scale, bias, stats, **options)

    members = [(STATS, 0.5, 1.2), (jaxnorm.init_stats(8), 0.9, 3.0)]
    stack = partial(jax.tree.map, lambda *leaves: jnp.stack(leaves))
    assert_close(jax.vmap(step)(*stack(*members)), stack(*(step(*member) for member in members)))


@pytest.mark.parametrize("name", [name for name in OURS if name != "renorm"])
@custom_backends
def test_against_finite_differences(name, backend, x64):
    check_grads(jax.jit(OURS[name]), inputs(dtype="float64"), 2, ["fwd", "rev"], eps=1e-6)


@custom_backends
def test_renorm_against_finite_differences(backend, x64):
    """Far from the running statistics `r` and `d` sit at their limits, and so are held fixed."""
    x, scale, bias = inputs(dtype="float64")
    x = x * 9 + 20
    r, d = renorm_correction(x)
    assert np.all(r == 1.5) and np.all(d == 0.5)
    check_grads(jax.jit(OURS["renorm"]), (x, scale, bias), 2, ["fwd", "rev"], eps=1e-6)


@pytest.mark.parametrize("name", ["batch", "rms", "group"])
def test_masked_against_finite_differences(name, x64):
    layer = partial(OURS[name], mask=draw(9, (8, 3, 1)) > -0.5)
    check_grads(jax.jit(layer), inputs(dtype="float64"), 2, ["fwd", "rev"], eps=1e-6)


@every_layer
@pytest.mark.parametrize("batch", ["8", "b"])
@pytest.mark.pairwise(most=3)
def test_export(name, batch, kernels):
    x, scale, bias = inputs()
    like_x = jax.ShapeDtypeStruct(jax.export.symbolic_shape(f"{batch}, 3, 8"), x.dtype)
    export = jax.export.export(
        jax.jit(value_and_grads(OURS[name])), platforms=["cpu", "cuda", "tpu"]
    )
    restored = jax.export.deserialize(export(like_x, scale, bias).serialize())
    assert_close(restored.call(x, scale, bias), expected(first_order, name))


@pytest.mark.parametrize("name", FAMILY)
def test_export_of_the_rest_of_the_family(name):
    ours, plain = (jax.jit(value_and_grads(layer)) for layer in FAMILY[name])
    assert_close(jax.export.export(ours)(*inputs()).call(*inputs()), plain(*inputs()))


@every_layer
@pytest.mark.pairwise
def test_saves_one_array_of_the_size_of_x(name):
    x, scale, bias = inputs(shape=(8, 30, 8))
    layer = partial(jaxnorm.add_layer_norm, x) if name == "add_layer" else OURS[name]
    saved = jax.eval_shape(lambda *args: jax.vjp(layer, *args)[1], x, scale, bias)
    assert sum(leaf.size >= x.size for leaf in jax.tree.leaves(saved)) == 1


@pytest.mark.parametrize("mapped", ["scale", "bias", "mask"])
@pytest.mark.pairwise(most=3)
def test_a_total_that_the_mapped_argument_does_not_reach(mapped, backend):
    """`y` has the mapped axis, and the total and its tangent must agree that they have none."""
    x, scale, bias = inputs(shape=(3, 8))
    stack = draw(5, (3, 3, 1)) > -1 if mapped == "mask" else draw(5, (3, 8))

    def layer(x, member):
        options = dict(scale=scale, bias=bias) | {mapped: member}
        return jnp.multiply(*jaxnorm.add_layer_norm(x, jnp.sin(x), **options))

    together = jax.vmap(jax.jit(layer), (None, 0))
    apart = jax.jit(jax.grad(lambda x: sum(loss(layer)(x, member) for member in stack)))
    assert_close(jax.jit(jax.grad(loss(together)))(x, stack), apart(x))
