"""`use_backend` and `explain`."""

from functools import partial

import jax
import jax.numpy as jnp
import pytest

import jaxnorm

X = jax.ShapeDtypeStruct((512, 768), "float32")
on_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="describes the CPU's choices")


def has_kernel(function, *args):
    return "@jaxnorm(" in function.lower(*args).as_text()


@on_cpu
def test_jit_sees_a_change_of_backend():
    step = jax.jit(jaxnorm.layer_norm)
    assert has_kernel(step, X)
    with jaxnorm.use_backend("xla"):
        assert not has_kernel(step, X)
    assert has_kernel(step, X)


def test_the_backward_pass_keeps_the_backend():
    def gradient(x):
        with jaxnorm.use_backend("xla"):
            y, pull = jax.vjp(jaxnorm.layer_norm, x)
        return pull(y)

    assert not has_kernel(jax.jit(gradient), X)


@on_cpu
def test_explain_lists_each_call_with_its_reason():
    @jax.jit
    def model(x):
        x = jaxnorm.rms_norm(jaxnorm.layer_norm(x), mask=x > 0)
        return jaxnorm.batch_norm(x, None, None, jaxnorm.init_stats(768), training=False)[0].sum()

    model(jnp.ones(X.shape))  # a cached trace must not hide the calls
    for function in (model, model, jax.grad(model)):
        choices = jaxnorm.explain(function, X)
        assert [choice[:3] for choice in choices] == [
            ("layer_norm", X.shape, "cpu"),
            ("rms_norm", X.shape, "xla"),
            ("batch_norm", X.shape, "xla"),
        ]
        assert "mask" in choices[1].reason


@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
def test_explain_sees_shardings():
    mesh = jax.make_mesh((4,), ("i",), (jax.sharding.AxisType.Auto,))
    x = jax.device_put(jnp.ones(X.shape), jax.NamedSharding(mesh, jax.P("i")))
    (choice,) = jaxnorm.explain(jaxnorm.layer_norm, x, axis=1)
    assert choice.backend == "xla" and "partition" in choice.reason


@pytest.mark.parametrize(
    ("options", "reason"), [(dict(mask=True), "mask"), (dict(dtype="float8_e5m2"), "float8_e5m2")]
)
def test_a_named_backend_raises_with_the_reason(options, reason, kernels):
    with pytest.raises(ValueError, match=f"layer_norm: the 'cpu' backend cannot serve.*{reason}"):
        jax.eval_shape(partial(jaxnorm.layer_norm, **options), X)


def test_the_cpu_backend_refuses_other_platforms(kernels):
    with pytest.raises(ValueError, match="compiled for tpu"):
        jax.jit(jaxnorm.layer_norm).trace(X).lower(lowering_platforms=("tpu",))


@on_cpu
def test_auto_leaves_very_short_runs_to_xla():
    x = jax.ShapeDtypeStruct((4096, 3), "float32")
    for layer in (jaxnorm.layer_norm, jaxnorm.local_response_norm):
        assert jaxnorm.explain(layer, x)[0][2:] == ("xla", "XLA is faster on runs of only 3 values")
        with jaxnorm.use_backend("cpu"):
            assert jaxnorm.explain(layer, x)[0][2:] == ("cpu", "requested")


def test_an_unknown_name():
    with pytest.raises(ValueError, match="name is 'fast', but must be one of"):
        jaxnorm.use_backend("fast")
