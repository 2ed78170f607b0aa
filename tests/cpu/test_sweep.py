"""Seeded shapes and dtypes through every CPU kernel, against float64 NumPy.

CI repeats this file for each instruction set, and under the sanitizers.
"""

import itertools
import math
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from support import assert_close, draw, with_grads

import jaxnorm
from jaxnorm._backends.spec import Spec

pytestmark = [pytest.mark.pairwise(most=10), pytest.mark.usefixtures("x64", "kernels")]

SIZES = [1, 2, 3, 4, 5, 7, 8, 9, 13, 15, 16, 17, 31, 32, 33, 61, 64, 67, 127, 130, 257, 521, 1031]
DTYPES = [(name, name) for name in ("float32", "bfloat16", "float16", "float64")]
DTYPES += [("bfloat16", "float32"), ("float32", "bfloat16"), ("float16", "float32")]
ACTIVATIONS = [None, "relu", "silu"]
EPSILON = 1e-2


def cases(rank, *chosen, count=21):
    """Random shapes, then chosen ones that reach the threaded and chunked paths."""
    rng = np.random.default_rng(rank)
    drawn = (tuple(map(int, rng.choice(SIZES, rank))) for _ in itertools.count())
    small = itertools.islice((shape for shape in drawn if math.prod(shape) < 300_000), count)
    rows = [(i, shape, *DTYPES[i % len(DTYPES)]) for i, shape in enumerate([*small, *chosen])]
    # Whole vectors of bfloat16, and results so large that they bypass the cache.
    rows += [(i, (5, 16, 48)[-rank:], *DTYPES[1]) for i in range(3)]
    rows += [(3, (5, 912, 1056) if rank == 3 else (4560, 1056), *DTYPES[1])]
    rows += [(6, (5, 464, 1040) if rank == 3 else (2320, 1040), *DTYPES[0])]
    return pytest.mark.parametrize(("seed", "shape", "dtype", "out"), rows, ids=str)


def arrays(seed, shape, axis, dtype, out):
    precise = "float64" if dtype == "float64" else "float32"
    x, dy = draw(seed, shape, dtype, mean=3, spread=2), draw(seed + 1, shape, out)
    return x, draw(seed + 2, shape[axis], precise), draw(seed + 3, shape[axis], precise), dy


def check(actual, expected, *like):
    """The results have the dtypes of the arrays `like`."""
    # The floor is for gradients that cancel to nothing, as they do over one or two values.
    assert_close(actual, expected, floor=1.0, dtype=[array.dtype for array in like])


@cases(2, (1100, 257), (5, 70_001), (60_000, 5), (4099, 64))
@pytest.mark.parametrize("center", [True, False])
def test_rows(seed, shape, dtype, out, center):
    x, scale, bias, dy = arrays(seed, shape, 1, dtype, out)
    params = (scale, bias) if center else (scale,)
    layer = partial(jaxnorm.layer_norm if center else jaxnorm.rms_norm, epsilon=EPSILON, dtype=out)
    expected = reference.normalize(x, scale, bias * center, dy, [1], [1], EPSILON, center)
    check(with_grads(layer, dy, x, *params), expected[: 2 + len(params)], dy, x, *params)


@pytest.mark.parametrize("shape", [(3, 70_001), (70, 5000)], ids=str)
def test_long_rows_that_start_with_an_outlier(shape):
    """They are summed in strips, and a second time about their mean."""
    x, scale, bias, dy = arrays(0, shape, 1, "float32", "float32")
    x = x.at[:, 0].set(1e4)
    expected = reference.normalize(x, scale, bias, dy, [1], [1], EPSILON)
    actual = with_grads(partial(jaxnorm.layer_norm, epsilon=EPSILON), dy, x, scale, bias)
    check(actual, expected, dy, x, scale, bias)


@cases(2, (1100, 257), count=14)
def test_residual(seed, shape, dtype, out):
    axis, center = int(seed % 5 != 0), seed % 3 != 0
    x, scale, _, dy = arrays(seed, shape, axis, dtype, out)
    residual, dtotal = draw(seed + 4, shape, dtype), draw(seed + 5, shape, dtype)
    layer = jaxnorm.add_layer_norm if center else jaxnorm.add_rms_norm
    layer = partial(layer, axis=axis, epsilon=EPSILON, dtype=out)
    (y, total), *grads = with_grads(layer, (dy, dtotal), x, residual, scale)
    np.testing.assert_array_equal(total, np.asarray(x) + np.asarray(residual))
    expected_y, dx, dscale, _ = reference.normalize(
        total, scale, np.zeros(scale.shape), dy, [axis], [axis], EPSILON, center
    )
    dx += reference.wide(dtotal)
    check([y, *grads], [expected_y, dx, dx, dscale], dy, x, x, scale)


@cases(3, (2, 67, 2500), (3, 700, 70), (300, 40, 13))
def test_columns(seed, shape, dtype, out):
    x, scale, bias, dy = arrays(seed, shape, 1, dtype, out)
    center = seed % 3 != 0
    params = (scale, bias) if center else (scale,)
    layer = jaxnorm.layer_norm if center else jaxnorm.rms_norm
    layer = partial(layer, axis=1, epsilon=EPSILON, dtype=out)
    expected = reference.normalize(x, scale, bias * center, dy, [1], [1], EPSILON, center)
    check(with_grads(layer, dy, x, *params), expected[: 2 + len(params)], dy, x, *params)


@cases(3, (70, 3, 1301), (2, 2, 150_001), (600, 70, 9), (37, 1100, 7), (9, 70, 610))
@pytest.mark.parametrize("axis", [1, 2])
def test_batch(seed, shape, dtype, out, axis):
    """Alternately in one call, and in the halves that a collective needs."""
    x, scale, bias, dy = arrays(seed, shape, axis, dtype, out)
    activation, stats = ACTIVATIONS[seed % 3], jaxnorm.init_stats(shape[axis], scale.dtype)
    options = dict(axis=axis, epsilon=EPSILON, activation=activation, dtype=out, training=True)

    def layer(x, scale, bias):
        if seed % 2:
            return jaxnorm.batch_norm(x, scale, bias, stats, **options)[0]
        shard = partial(jaxnorm.batch_norm, stats=stats, axis_name="i", **options)
        mesh = jax.make_mesh((1,), ("i",), (jax.sharding.AxisType.Auto,))
        return jax.shard_map(shard, mesh=mesh, in_specs=jax.P(), out_specs=jax.P())(x, scale, bias)[
            0
        ]

    expected = reference.normalize(
        x, scale, bias, dy, [0, 3 - axis], [axis], EPSILON, True, activation
    )
    check(with_grads(layer, dy, x, scale, bias), expected, dy, x, scale, bias)


@pytest.mark.parametrize(("dtype", "out"), DTYPES[:5])
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize(("channels", "has_skip"), [(48, False), (64, True), (37, True)])
def test_padded_sequences(channels, has_skip, activation, dtype, out):
    """Rows are taken a few at a time, and those must be all valid or all padding."""
    lengths = [200, 0, 16, 15, 199, 200, 200, 1, 77, 17, 130]
    x, scale, bias, dy = arrays(0, (len(lengths), 200, channels), 2, dtype, out)
    mask = (np.arange(200) < np.array(lengths)[:, None])[..., None]
    x = np.where(mask | (np.arange(200) % 7 > 0)[:, None], x, np.array(np.nan, x.dtype))
    skip = {"skip": draw(6, x.shape, out)} if has_skip else {}
    options = dict(epsilon=EPSILON, activation=activation, dtype=out, mask=mask, training=True)
    stats = jaxnorm.init_stats(channels, scale.dtype)

    def layer(x, scale, bias, skip=None):
        return jaxnorm.batch_norm(x, scale, bias, stats, skip=skip, **options)[0]

    spec = Spec((0, 1), (2,), EPSILON, jnp.dtype(out), True, activation)
    params = dict(scale=scale[None, None], bias=bias[None, None])
    want = reference.operation(spec, x=x, dy=dy, mask=mask, **params, **skip)
    z = reference.operation(replace(spec, activation=None), x=x, mask=mask, **params, **skip)["y"]
    assert np.abs(z).min() > 5e-7  # or else rounding would decide which side of a ReLU it is on
    expected = [want["y"], want["dx"], want["dscale"].ravel(), want["dbias"].ravel()]
    inputs = (x, scale, bias, *skip.values())
    check(with_grads(layer, dy, *inputs), expected + [want["dskip"]] * has_skip, dy, *inputs)


@cases(3, (1, 3100, 96), (3, 66, 2100), (5, 1280, 49), (2, 6, 20_000))
@pytest.mark.parametrize("axis", [1, 2])
def test_groups(seed, shape, dtype, out, axis):
    x, scale, bias, dy = arrays(seed, shape, axis, dtype, out)
    divisors = [n for n in range(1, shape[axis] + 1) if shape[axis] % n == 0]
    groups, activation = divisors[seed % len(divisors)], ACTIVATIONS[seed % 3]
    options = dict(axis=axis, epsilon=EPSILON, activation=activation)
    layer = partial(jaxnorm.group_norm, num_groups=groups, dtype=out, **options)
    expected = reference.group_norm(x, scale, bias, dy, groups, **options)
    check(with_grads(layer, dy, x, scale, bias), expected, dy, x, scale, bias)


@cases(2, (3000, 8), (2, 700), (70, 33), count=28)
@pytest.mark.pairwise(most=40)
def test_groups_of_vectors(seed, shape, dtype, out):
    """Of widths on both sides of where vectors cross the groups, with an outlier first in some."""
    width = [2, 3, 4, 6, 7, 8, 12, 15, 16, 24, 25][(seed + shape[0]) % 11]
    lines, groups = shape[0], min(shape[1], 1 + 500_000 // (shape[0] * width))
    x, scale, bias, dy = arrays(seed, (lines, groups * width), 1, dtype, out)
    x = x.at[::2, ::width].add(30)
    options = dict(axis=1, epsilon=EPSILON, activation=ACTIVATIONS[seed % 3])
    layer = partial(jaxnorm.group_norm, num_groups=groups, dtype=out, **options)
    expected = reference.group_norm(x, scale, bias, dy, groups, **options)
    check(with_grads(layer, dy, x, scale, bias), expected, dy, x, scale, bias)


@cases(3, (4, 40, 2100), (1000, 3, 96))
@pytest.mark.parametrize("axis", [1, 2])
def test_local_response(seed, shape, dtype, out, axis):
    x, _, _, dy = arrays(seed, shape, axis, dtype, dtype)
    size = [(2, 2), (0, 0), (1, 3), (2, 1), (20, 9)][seed % 5]
    options = dict(size=size, k=1.5, alpha=0.3, beta=[0.75, 0.6, 1.0][seed % 3], axis=axis)
    actual = with_grads(partial(jaxnorm.local_response_norm, **options), dy, x)
    check(actual, reference.local_response_norm(x, dy, **options), x, x)


@pytest.mark.parametrize("shape", [(0, 3, 4), (2, 0, 4), (2, 3, 0)])
def test_empty_inputs(shape):
    x, ones = jnp.zeros(shape), jnp.ones(shape[-1])
    stats = jaxnorm.init_stats(shape[-1])
    for layer in [
        jaxnorm.layer_norm,
        jaxnorm.rms_norm,
        jaxnorm.instance_norm,
        partial(jaxnorm.group_norm, num_groups=2),
        lambda x, scale: jaxnorm.batch_norm(x, scale, None, stats, training=True)[0],
        lambda x, scale: jaxnorm.local_response_norm(x),
    ]:
        check(with_grads(layer, x, x, ones), [x, x, np.zeros(shape[-1])], x, x, ones)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_half_precision_value_converts(dtype):
    """A sum with a residual shows loads and stores alone: subnormals, ties, overflow and NaN."""
    x = np.arange(2**16, dtype=np.uint16).view(jnp.dtype(dtype)).reshape(256, 256)
    if dtype == "bfloat16":  # XLA flushes float32's subnormals
        x = np.where(np.abs(x.astype(np.float32)) < 1e-30, np.zeros_like(x), x)
    for residual in (np.zeros_like(x), x, np.roll(x, 1029)):
        _, total = jaxnorm.add_rms_norm(x, residual)
        with np.errstate(all="ignore"):
            np.testing.assert_array_equal(reference.wide(total), reference.wide(x + residual))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("beta", [0.75, 0.5, 0.9])
def test_power_is_accurate_over_the_whole_range(dtype, beta):
    x = np.geomspace(1e-12, 1e12, 4001).astype(dtype).reshape(1, -1)
    y = jaxnorm.local_response_norm(x, size=1, k=0, alpha=1, beta=beta)
    expected = reference.wide(x) ** (1 - 2 * beta)
    np.testing.assert_allclose(y, expected, rtol=100 * np.finfo(dtype).eps)
