"""The XLA backend's two-stage sums, on shapes large enough for an axis to be cut into runs."""

from functools import partial

import jax
import pytest
import reference
from support import assert_close, draw, with_grads

import jaxnorm

LAYER = partial(jaxnorm.group_norm, num_groups=4, activation="silu")


@pytest.fixture(autouse=True)
def xla():
    with jaxnorm.use_backend("xla"):
        yield


@pytest.mark.parametrize("shape", [(2, 1024, 8), (2, 1000, 8), (2, 1009, 8), (2, 24, 12, 8)])
def test_values(shape):
    x, dy, scale, bias = draw(0, shape, mean=3.0), draw(1, shape), draw(2, 8), draw(3, 8)
    expected = reference.group_norm(x, scale, bias, dy, 4, -1, 1e-6, "silu")
    assert_close(with_grads(LAYER, dy, x, scale, bias), expected)


@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_a_mesh_gathers_nothing(axis):
    mesh = jax.make_mesh((4,), ("i",), (jax.sharding.AxisType.Auto,))
    split = jax.NamedSharding(mesh, jax.P(*[None] * axis, "i"))
    x = jax.ShapeDtypeStruct((4, 4096, 8), "float32", sharding=split)
    text = jax.jit(partial(with_grads, LAYER)).lower(x, x).compile().as_text()
    assert "all-gather" not in text and "all-to-all" not in text
