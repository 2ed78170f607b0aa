"""JAX's debugging tools, and the solvers that need forward mode."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify, jet
from plain import OURS, PLAIN, inputs, loss, value_and_grads
from support import assert_close

import jaxnorm

pytestmark = pytest.mark.pairwise(most=2)

every_layer = pytest.mark.parametrize("name", OURS)
custom_backends = pytest.mark.parametrize("backend", ["cpu", "xla"], indirect=True)
ZEROS = np.zeros((2, 8), "float32")
MAKES_NAN = {
    "layer": partial(jaxnorm.layer_norm, epsilon=0),
    "lrn": partial(jaxnorm.local_response_norm, k=0),
}


@pytest.mark.parametrize("layer", MAKES_NAN.values(), ids=MAKES_NAN)
def test_debug_nans(layer, backend):
    with jax.debug_nans():
        for function in (layer, jax.jit(layer), jax.grad(lambda x: layer(x).sum())):
            with pytest.raises(FloatingPointError, match="nan"):
                jax.block_until_ready(function(ZEROS))


@pytest.mark.parametrize("name", ["renorm", "lrn"])
def test_debug_nans_passes_sound_input(name, backend):
    want = value_and_grads(PLAIN[name])(*inputs())
    with jax.debug_nans(), jax.disable_jit():
        assert_close(value_and_grads(OURS[name])(*inputs()), want)


@pytest.mark.parametrize("layer", MAKES_NAN.values(), ids=MAKES_NAN)
def test_checkify_reports_a_nan(layer, backend):
    forward = jax.jit(checkify.checkify(layer, checkify.nan_checks))
    assert "nan" in forward(ZEROS)[0].get()
    _, pullback = jax.vjp(layer, ZEROS + np.arange(8, dtype="float32"))
    assert (
        "nan" in jax.jit(checkify.checkify(pullback, checkify.nan_checks))(ZEROS + np.inf)[0].get()
    )


@every_layer
@custom_backends
def test_checkify_passes_sound_input(name, backend):
    error, _ = jax.jit(checkify.checkify(value_and_grads(OURS[name]), checkify.all_checks))(
        *inputs()
    )
    assert error.get() is None


@every_layer
def test_the_profiler_sees_the_layers_name(name, backend):
    text = jax.jit(value_and_grads(OURS[name])).lower(*inputs()).as_text(debug_info=True)
    scope = {"renorm": "batch_renorm", "lrn": "local_response_norm"}.get(name, f"{name}_norm")
    assert f"/jvp({scope})/" in text and f"/transpose(jvp({scope}))/" in text


def test_no_tracer_leaks(backend):
    with jax.checking_leaks():
        jax.eval_shape(
            jax.jacfwd(jax.grad(loss(jax.vmap(OURS["layer"], (0, None, None))))), *inputs()
        )


@pytest.mark.parametrize("name", [name for name in OURS if name != "renorm"])  # jet lacks clip
def test_jet_reads_the_autodiff_backend(name):
    x, scale, bias = inputs(shape=(2, 64, 8))
    ours, plain = (lambda x, f=f: f(x, scale, bias) for f in (OURS[name], PLAIN[name]))
    with jaxnorm.use_backend("autodiff"):
        y, (first,) = jax.jit(lambda x: jet.jet(ours, (x,), ((jnp.cos(x),),)))(x)
    assert_close((y, first), jax.jit(lambda x: jax.jvp(plain, (x,), (jnp.cos(x),)))(x))


def jacobians(layer, *args):
    _, tangent = jax.linearize(layer, *args)
    _, pullback = jax.vjp(layer, *args)
    moves = jax.tree.map(jnp.cos, args)
    return (
        jax.jacfwd(loss(layer), (0, 1, 2))(*args),
        tangent(*moves),
        jax.linear_transpose(tangent, *args)(moves[0]),
        jax.linear_transpose(pullback, args[0])(moves),
    )


def penalty_under_checkpoint(layer, *args):
    def penalty(*args):
        return jnp.sum(jax.grad(loss(jax.checkpoint(layer)))(*args) ** 2)

    return jax.grad(jax.checkpoint(penalty), (0, 1, 2))(*args)


def implicit_gradient(layer, x, scale, bias):
    """Through the fixed point of z = x + layer(z) / 50, found by iteration in both directions."""

    def iterate(step, start):
        return lax.fori_loop(0, 20, lambda _, z: step(z), start)

    def solve_linear(g, target):
        def solve(matvec, b):
            return iterate(lambda z: z + b - matvec(z), b)

        return lax.custom_linear_solve(g, target, solve, solve)

    def root(x, scale, bias):
        def excess(z):
            return z - x - layer(z, scale, bias) / 50

        return lax.custom_root(excess, x, lambda f, z: iterate(lambda z: z - f(z), z), solve_linear)

    return jax.grad(loss(root), (0, 1, 2))(x, scale, bias)


@pytest.mark.parametrize(
    ("use", "name"),
    [
        *((jacobians, name) for name in OURS),
        *((penalty_under_checkpoint, name) for name in ("batch", "add_layer", "group", "lrn")),
        *((implicit_gradient, name) for name in ("renorm", "layer")),
    ],
)
@pytest.mark.pairwise(most=3)
def test_uses_of_derivatives(use, name, x64):
    def on_every_backend(*args):
        backends = [jaxnorm.use_backend(backend, fallback=True) for backend in ("cpu", "xla")]
        return use(PLAIN[name], *args), [backend(use)(OURS[name], *args) for backend in backends]

    plain, ours = jax.jit(on_every_backend)(*inputs(dtype="float64"))
    assert_close(ours, [plain] * 2, 1e-9)
