"""A fused norm computes its formula at every position, padding and empty masks included."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from fuse_support import assert_same_everywhere, backends_of, found
from jax import lax
from spellings import mean, total
from support import draw, has_kernels

import jaxnorm

M = jnp.array([True, True, True, False])
X = draw(0, (6, 5, 8))
VALID = jnp.asarray(np.arange(5) < np.c_[[5, 3, 0, 1, 2, 4]])[..., None]  # one example is empty


@pytest.fixture(params=["cpu", "xla"])
def backend(request):
    """Small inputs reach the kernels only if those are asked for."""
    with jaxnorm.use_backend(request.param, fallback=True):
        yield request.param if has_kernels() else "xla"


@pytest.mark.parametrize("low", [-np.inf, -1e30])
def test_what_the_user_adds_to_padding_stays(low):
    x, mask = jnp.array([[1.0, 2, 3, 0]] * 2), jnp.stack([M, M])

    def function(x):
        return jax.nn.softmax(jax.nn.standardize(x, where=mask) + jnp.where(mask, 0, low))

    assert jaxnorm.fuse(function)(x)[0, 3] == 0
    assert_same_everywhere(function, x)


def test_padding_of_minus_infinity_stays():
    def function(x):
        return jax.nn.softmax(jax.nn.standardize(x, where=M))

    assert jaxnorm.fuse(function)(jnp.array([1.0, 2, 3, -np.inf]))[3] == 0


@pytest.mark.parametrize("own", [False, True])
@pytest.mark.pairwise(most=2)
def test_a_skip_and_a_relu_are_the_users_own(own, backend):
    def function(x, skip):
        if own:
            y = jaxnorm.instance_norm(x, mask=VALID)
        else:
            y = jax.nn.standardize(x, 1, where=VALID | (np.arange(5) < 2)[None, :, None])
        return jax.nn.relu(y + skip)

    if backend == "cpu" or not own:  # a layer of ours on XLA has nothing to gain
        assert found(function, X, X)[0][-2:] == ["skip", "relu"]
    assert backends_of(function, X, X) == [backend]
    for garbage in (-np.inf, np.nan, 1e30):
        assert_same_everywhere(function, X, jnp.where(VALID, X, garbage))


@pytest.mark.pairwise(most=1)
def test_our_layers_keep_their_own_policy(backend):
    def function(x, skip, w):
        return jax.nn.relu(jaxnorm.instance_norm(x, mask=VALID, skip=skip)) * w, (
            jaxnorm.instance_norm(x, mask=VALID) * w
        )

    spoiled = jnp.where(VALID, X, np.nan)
    assert np.isfinite(jaxnorm.fuse(function)(spoiled, spoiled, X[0, 0])).all()
    assert_same_everywhere(function, spoiled, spoiled, X[0, 0])


def test_flaxs_layer_norm_of_an_empty_mask_is_nan(backend):
    def function(params, x):
        mask = jnp.array([[True], [False]])
        return jnp.nan_to_num(nn.LayerNorm().apply({"params": params}, x, mask=mask))

    params, x = {"scale": jnp.ones(4), "bias": jnp.ones(4)}, jnp.arange(1.0, 9).reshape(2, 4)
    np.testing.assert_array_equal(jaxnorm.fuse(function)(params, x)[1], np.zeros(4))
    assert backends_of(function, params, x) == [backend]
    assert_same_everywhere(function, params, x)


def test_where_is_no_product():
    def function(x, g):
        m, var = x.mean(where=M), x.var(where=M)
        return jnp.where(M, (x - m) * g, 0) / jnp.sqrt(var + 1e-5)

    g = jnp.array([1, 1, 1, np.nan])
    assert found(function, g, g) == [["layer_norm", "mask", "scale"]]
    assert jaxnorm.fuse(function)(jnp.array([1.0, 2, 3, 0]), g)[3] == 0
    assert jaxnorm.fuse(function)(jnp.array([1, 2, 3, np.nan]), g)[3] == 0


def by_where(values, mask):
    return jnp.where(mask, values, 0)


def by_product(values, mask):
    return values * mask.astype(values.dtype)


COUNTS = {"bare": lambda n: n, "floored": lambda n: jnp.maximum(n, 1), "tiny": lambda n: n + 1e-7}


@pytest.mark.pairwise(most=2)
@pytest.mark.parametrize("second_count", COUNTS)
@pytest.mark.parametrize("first_count", ["bare", "floored"])
@pytest.mark.parametrize("second", [by_where, by_product])
@pytest.mark.parametrize("first", [by_where, by_product])
def test_each_statistic_treats_padding_as_it_was_written(first, second, first_count, second_count):
    def function(x, mask):
        count = total(mask.astype(x.dtype), 1)
        m = total(first(x, mask), 1) / COUNTS[first_count](count)
        var = total(second((x - m) ** 2, mask), 1) / COUNTS[second_count](count)
        return (x - m) * lax.rsqrt(var + 0.1), m, var

    assert found(function, X, VALID) == [["instance_norm", "mask"]]
    with jaxnorm.use_backend("cpu", fallback=True):
        assert_same_everywhere(lambda x: function(x, VALID), X.at[1:3, 4, 2].set(np.nan))


@pytest.mark.pairwise(most=1)
def test_an_empty_shard_counts_for_nothing(backend):
    def function(x, mask):
        count = lax.psum(total(mask.astype(x.dtype), 0), "i")
        m = lax.psum(total(by_where(x, mask), 0), "i") / count
        var = lax.psum(total(by_where((x - m) ** 2, mask), 0), "i") / count
        return (x - m) * lax.rsqrt(var + 1e-5), var

    mapped = jax.vmap(jaxnorm.fuse(function), axis_name="i")
    for mask in (VALID, VALID & False):
        got, want = mapped(X, mask), jax.vmap(function, axis_name="i")(X, mask)
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-4, 1e-5), got, want)


def test_without_epsilon_a_tiny_input_is_still_normalized(backend):
    def function(x):
        return x * lax.rsqrt(mean(x * x))

    assert_same_everywhere(function, jnp.full((2, 16), 1e-18))
