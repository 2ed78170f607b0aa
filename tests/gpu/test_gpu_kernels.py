"""The GPU kernels against float64 NumPy: on a card if there is one, else in the interpreter."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from gpu_interpreter import card_or_interpreter
from support import TOLERANCE, assert_close, draw, with_grads

import jaxnorm

pytestmark = [
    pytest.mark.pairwise(most=1),
    pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="needs jax 0.11.2"),
]
EPSILON = 1e-6


@pytest.fixture(autouse=True)
def gpu_kernels(monkeypatch):
    # With few blocks, a small input already makes each one walk over several tiles.
    monkeypatch.setattr("jaxnorm._backends.gpu.card.multiprocessors", lambda: 2)
    with card_or_interpreter(), jaxnorm.use_backend("gpu"):
        yield


def expected(x, scale, bias, dy, center=True, axes=1):
    last = range(x.ndim - axes, x.ndim)
    return reference.normalize(x, scale, bias, dy, last, last, EPSILON, center)


def arrays(shape, dtype="float32", axes=1):
    """`x`, `scale`, `bias` and `dy`."""
    x, dy = draw(0, shape, dtype, mean=1.0), draw(1, shape, dtype)
    return x, draw(2, shape[-axes:], mean=1.0), draw(3, shape[-axes:]), dy


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        pytest.param((9, 1000), "bfloat16", id="overlapping rows and columns"),
        pytest.param((3, 2051), "float32", id="one row a tile, odd width"),
        pytest.param((7,), "float16", id="fewer rows than a tile"),
    ],
)
def test_layer_norm(shape, dtype):
    x, scale, bias, dy = arrays(shape, dtype)
    results = with_grads(jaxnorm.layer_norm, dy, x, scale, bias)
    assert_close(results, expected(x, scale, bias, dy), dtype=[dtype, dtype, "float32", "float32"])


def test_rms_norm_over_two_axes_into_another_dtype():
    x, scale, bias, dy = arrays((2, 9, 4, 16), "float16", axes=2)
    x, dy = x * 300, dy.astype("float32") * 300  # the squares overflow float16
    results = with_grads(
        lambda x, scale: jaxnorm.rms_norm(x, scale, axis=(2, 3), dtype="float32"), dy, x, scale
    )
    want = expected(x, scale, 0 * bias, dy, center=False, axes=2)[:3]
    assert_close(results, want, dtype=["float32", "float16", "float32"])


@pytest.mark.parametrize("center", [True, False])
def test_residual(center):
    x, scale, bias, dy = arrays((17, 100))
    residual, dtotal = draw(4, x.shape), draw(5, x.shape)
    layer = jaxnorm.add_layer_norm if center else jaxnorm.add_rms_norm
    parameters = (scale, bias) if center else (scale,)
    results = with_grads(layer, (dy, dtotal), x, residual, *parameters)
    y, dx, *grads = expected(x + residual, scale, bias * center, dy, center)
    dx = dx + reference.wide(dtotal)
    assert_close(results, (y, x + residual, dx, dx, *grads[: len(parameters)]))


def test_hard_rows():
    x, _, _, dy = map(np.array, arrays((6, 1000)))
    x[0] += 10_000
    x[1, 0] = 1e6
    x[2], x[3] = 1234.0, 0.1
    x[4, -1] = np.inf
    y, dx = map(np.asarray, with_grads(jaxnorm.layer_norm, dy, x))
    assert not y[2:4].any()
    assert not np.isfinite(y[4]).any()
    for row in (0, 1, 2, 3, 5):
        want = expected(x[row], np.ones(1000), np.zeros(1000), dy[row])[:2]
        # A float32 mean of 10,000 is saved to within 5e-4.
        assert_close((y[row], dx[row]), want, 1e-3 if row == 0 else TOLERANCE["float32"])


def test_vmap_gives_each_example_its_own_parameter_gradients():
    x, scale, bias, dy = arrays((2, 5, 768))
    scales = jnp.stack([scale, -scale])

    def example(x, scale, dy):
        return with_grads(jaxnorm.layer_norm, dy, x, scale, bias)

    (choice,) = jaxnorm.explain(jax.vmap(example), x, scales, dy)
    assert choice.backend == "gpu"
    each = [expected(x[i], scales[i], bias, dy[i]) for i in range(2)]
    results = jax.jit(jax.vmap(example))(x, scales, dy)
    assert_close(results, [np.stack(pair) for pair in zip(*each, strict=True)])


def test_a_scale_for_every_row():
    x, _, bias, dy = arrays((2, 1, 256), "bfloat16")
    scales = draw(2, x.shape, mean=1.0)
    y, dx, dscale = with_grads(lambda x, scales: jaxnorm.layer_norm(x, scales, bias), dy, x, scales)
    for i in range(2):
        want = expected(x[i], scales[i, 0], bias, dy[i])[:3]
        assert_close((y[i], dx[i], dscale[i, 0]), want, dtype=["bfloat16", "bfloat16", "float32"])
