"""`use_backend` and `explain`."""

import gc
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from threading import Barrier, Event

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.extend.core import Jaxpr
from plain import OURS, inputs, value_and_grads
from support import has_kernels

import jaxnorm
import jaxnorm.nnx

X = jax.ShapeDtypeStruct((512, 768), "float32")
on_cpu = pytest.mark.skipif(not has_kernels(), reason="describes the CPU kernels' choices")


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
    ("options", "reason"),
    [(dict(mask=np.arange(768) > 0), "mask"), (dict(dtype="float8_e5m2"), "float8_e5m2")],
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


@on_cpu
def test_fallback_and_decorating():
    selection = jaxnorm.use_backend("cpu", fallback=True)

    @selection
    def model(x):
        return jaxnorm.rms_norm(jaxnorm.layer_norm(x), mask=x > 0)

    with jaxnorm.use_backend("autodiff"):
        for _ in range(2):
            assert [choice.backend for choice in jaxnorm.explain(model, X)] == ["cpu", "xla"]
            with selection, selection:
                assert jaxnorm.explain(jaxnorm.layer_norm, X)[0].backend == "cpu"
        assert jaxnorm.explain(jaxnorm.layer_norm, X)[0].backend == "autodiff"
    assert "jaxnorm(" not in jax.jit(model).trace(X).lower(lowering_platforms=("tpu",)).as_text()


def test_the_environment_sets_the_default_for_every_thread():
    script = """
import concurrent.futures, jax, jaxnorm
x = jax.ShapeDtypeStruct((512, 768), "float32")
ask = concurrent.futures.ThreadPoolExecutor().submit(jaxnorm.explain, jaxnorm.layer_norm, x)
print(ask.result()[0].backend)
"""

    def run(name):
        environment = {**os.environ, "JAXNORM_BACKEND": name}
        return subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True)

    assert run("autodiff").stdout.strip() == b"autodiff"
    assert b"JAXNORM_BACKEND is 'fast', but must be one of" in run("fast").stderr


@pytest.mark.parametrize("name", OURS)
def test_the_xla_backend_binds_no_primitive_of_ours(name):
    with jaxnorm.use_backend("xla"):
        for function in (OURS[name], value_and_grads(OURS[name])):
            text = jax.make_jaxpr(function)(*inputs()).pretty_print(use_color=False)
            assert not re.search(r"= jaxnorm\w*\[", text)
    assert re.search(r"= jaxnorm\w*\[", str(jax.make_jaxpr(partial(OURS[name]))(*inputs())))


def test_explain_counts_every_call_of_a_cached_trace(backend):
    layer = jax.jit(jaxnorm.layer_norm)

    def model(x):
        return jax.checkpoint(layer)(layer(layer(x))).sum()

    for function in (model, jax.grad(model)):
        assert [choice.backend for choice in jaxnorm.explain(function, X)] == [backend] * 3


def test_explain_leaves_an_nnx_layer_as_it_is():
    layer = jaxnorm.nnx.BatchNorm(768, rngs=nnx.Rngs(0))
    for function in (layer, layer.__call__):
        assert [choice.layer for choice in jaxnorm.explain(function, jnp.ones(X.shape))] == [
            "batch_norm"
        ]
    assert not layer.mean[...].any()


def test_explain_keeps_nothing():
    def live_jaxprs():
        jaxnorm.explain(jaxnorm.layer_norm, X)
        gc.collect()
        return sum(isinstance(thing, Jaxpr) for thing in gc.get_objects())

    before = live_jaxprs()
    for _ in range(10):
        jaxnorm.explain(jaxnorm.layer_norm, X)
    assert live_jaxprs() < before + 5


def test_two_threads_inside_one_selection():
    shared, both_inside, first_left = jaxnorm.use_backend("auto"), Barrier(2, timeout=9), Event()

    def afterwards(own):
        with jaxnorm.use_backend(own):
            if own == "autodiff":
                both_inside.wait()  # until the other has entered
            with shared:
                if own == "xla":
                    both_inside.wait()
                both_inside.wait()
                assert own == "xla" or first_left.wait(9)
            first_left.set()
            return jaxnorm.explain(lambda x: jaxnorm.rms_norm(x), jnp.ones(3))[0].backend

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(afterwards, ["xla", "autodiff"])) == ["xla", "autodiff"]
