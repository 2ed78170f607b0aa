"""Layers and functions with state on 3 and 6 devices. test_meshes.py runs it in a new process."""

import jax
from plain import OURS, STATS, inputs
from support import assert_close, with_grads
from test_meshes import compile_and_run, make_mesh, place

import jaxnorm

x, scale, bias = inputs(shape=(2, 3072, 8))
FUNCTIONS = [
    lambda x: with_grads(lambda x: OURS["group"](x, scale, bias), x * x, x),
    lambda x: jaxnorm.batch_renorm(x, scale, bias, STATS, training=True, rmax=2, dmax=1),
    lambda x: jaxnorm.update_moments(jaxnorm.init_moments(scale), x)[:3],
    lambda x: jaxnorm.spectral_norm(x, scale),
]


def everything(x):
    return [function(x) for function in FUNCTIONS]


expected = jax.jit(everything)(x)
for kind, devices in [(jax.sharding.AxisType.Auto, 3), (jax.sharding.AxisType.Explicit, 6)]:
    mesh = make_mesh(kind, devices)
    with jax.set_mesh(mesh):
        actual, found = compile_and_run(everything, place(mesh, x, jax.P(None, "i")))
    assert "all-gather" not in found and "all-to-all" not in found, found
    assert_close(actual, expected, floor=1.0)
