"""`fuse` changes the norms and nothing else: not the code around them, nor what was asked for."""

import gc
import os
import pickle
import sys
import weakref
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from fuse_support import assert_same, backends_of, compilations, found
from jax import P, lax
from jax.ad_checkpoint import checkpoint_name, print_saved_residuals
from jax.experimental.xla_metadata import set_xla_metadata
from spellings import mean, rms, standard
from support import assert_close, draw

import jaxnorm

os.environ["KERAS_BACKEND"] = "jax"
X, W, KEY = draw(0, (4, 8, 8), mean=0.3), draw(1, 8), jax.random.key(0)
on_devices = pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")


def lowered(function, *args):
    return jax.jit(function).lower(*args).as_text(debug_info=True)


@on_devices
def test_a_data_parallel_network():
    class Network(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.relu(nn.BatchNorm(False, axis_name="i")(nn.Conv(8, (3,))(x)))
            return nn.relu(jax.nn.standardize(x))

    mesh = jax.make_mesh((4,), ("i",), (jax.sharding.AxisType.Auto,))
    apply = partial(Network().apply, mutable=["batch_stats"])
    function = jax.shard_map(apply, mesh=mesh, in_specs=(P(), P("i")), out_specs=(P("i"), P()))
    variables = Network().init(KEY, X)
    expected = [["batch_norm", "scale", "bias", "relu"], ["layer_norm", "relu"]]
    assert found(function, variables, X) == expected
    assert_same(function, variables, X)


def test_integers_far_from_a_norm_stay():
    def function(x):
        return rms(x), [(jnp.int32(1103515245) * k).astype("float32") for k in (3, 5)]

    np.testing.assert_allclose(jaxnorm.fuse(function)(X)[1], [-9.84e8, 1.22e9], 1e-2)


def test_the_other_equations_are_the_same_and_in_order():
    def function(x, w):
        t = jnp.sin(x) + x
        m, var = mean(t), t.var(-1, keepdims=True)
        jnp.tan(w)  # nothing reads it
        jax.jit(lambda: None)()
        first, second = jnp.exp(var), jnp.where(w > 0, w, 1)
        y = (t - m) * lax.rsqrt(var + 1e-3) * (1 + w)
        return y + jnp.cos(x), first, second, w.astype("bfloat16"), w.astype("bfloat16")

    def others(function):
        names = (e.primitive.name for e in jax.make_jaxpr(function)(X, W).eqns)
        return [name for name in names if name in ("sin", "tan", "exp", "gt", "cos")]

    assert found(function, X, W) == [["layer_norm", "residual", "scale"]]
    assert others(jaxnorm.fuse(function)) == others(function)
    assert_same(function, X, W)


def test_a_jit_that_holds_a_whole_norm_stays():
    function = jax.jit(lambda x, w: rms(x) * w * x)
    (call,) = jax.make_jaxpr(jaxnorm.fuse(function))(X, W).eqns
    assert "rsqrt" not in str(call.params["jaxpr"]) and found(function, X, W)[0][1] == "scale"


def test_a_mask_that_only_the_caller_of_a_jit_knows():
    norm = jax.jit(lambda x, mask: x * lax.rsqrt(jnp.sum(x * x * mask) / jnp.sum(mask) + 1e-3))
    assert found(lambda x: norm(x, 1 - (x > 1).astype(x.dtype)), X) == [["rms_norm", "mask"]]


STRICT = {
    "no jit": jax.disable_jit,
    "checks": partial(jax.enable_checks, True),
    "NaN": partial(jax.debug_nans, True),
    "leaks": jax.checking_leaks,
    "promotion": partial(jax.numpy_dtype_promotion, "strict"),
}


@pytest.mark.parametrize("name", STRICT)
@pytest.mark.pairwise(most=2)
def test_under_jaxs_debugging_options(name):
    def function(x):
        return jax.checkpoint(partial(standard, where=X > -2))(x) * 2

    with STRICT[name]():
        assert_close(jaxnorm.fuse(function)(X), function(X), floor=1)


def test_a_norm_that_ends_inside_a_jit():
    def function(x, w):
        return jax.jit(lambda var: (x * lax.rsqrt(var + 1e-3) * w * x, var, 1.0))(mean(x * x))

    assert found(function, X, W) == [["rms_norm", "scale"]]
    assert_same(function, X, W)


def test_equal_results_are_separate_buffers():
    def function(x, z):
        return x.astype("bfloat16"), x.astype("bfloat16"), rms(x + z), x + z, x + z

    results = jaxnorm.fuse(function)(X, X)
    doubled = jax.jit(lambda arrays: [a * 2 for a in arrays], donate_argnums=0)(results)
    assert_close(doubled[-1], 4 * X)


@pytest.mark.parametrize("nested", [False, True])
def test_an_input_may_be_donated_after_its_norm(nested):
    donating = jax.jit(jnp.sin, donate_argnums=0)
    if nested:
        donating = jax.custom_jvp(donating)
        donating.defjvps(lambda tangent, *_: tangent)

    def function(x):
        y = rms(x)
        return y + donating(x)

    assert_close(jaxnorm.fuse(function)(X + 0), rms(X) + jnp.sin(X), floor=1)


def test_a_twin_that_was_donated_is_not_read():
    def function(x, z):
        return jax.jit(jnp.sin, donate_argnums=0)(x + z), rms(x + z), x + z

    assert_close(jaxnorm.fuse(function)(X, X), function(X, X), floor=1)


def test_a_name_for_remat_holds(capsys):
    def block(x, w):
        return jnp.sin(checkpoint_name(rms(x), "n") * w).sum()

    policy = jax.checkpoint_policies.save_only_these_names("n")
    for function in (block, jaxnorm.fuse(block)):
        print_saved_residuals(jax.checkpoint(function, policy=policy), X, W)
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == 6 and "from the argument" not in lines[2] + lines[5]


def test_scopes_and_metadata_hold():
    def function(x, w):
        with jax.named_scope("the_norm"), set_xla_metadata(on_norm="1"):
            y = rms(x)
        with jax.named_scope("the_scale"), set_xla_metadata(on_norm="1"):
            y = y * w
        with set_xla_metadata(on_relu="1"):
            y = jax.nn.relu(y)
        first = w.astype("bfloat16")
        with jax.named_scope("the_cast"), set_xla_metadata(on_cast="1"):
            return y, first, w.astype("bfloat16")

    assert found(function, X, W) == [["rms_norm", "scale"]]
    text = lowered(jaxnorm.fuse(function), X, W)
    words = ("the_norm", "the_scale", "the_cast", "on_norm", "on_relu", "on_cast")
    assert [word for word in words if word not in text] == []


HIGHEST = lax.AccuracyMode.HIGHEST


def with_metadata(function, *args):
    with set_xla_metadata(mark="1"):
        return function(*args)


REQUESTS = {
    "accuracy": lambda x: x * lax.rsqrt(mean(x * x) + 1e-3, accuracy=HIGHEST),
    "precision": lambda x: (
        x * lax.rsqrt(jnp.einsum("ijk,ijk->ij", x, x, precision="highest")[..., None] + 1e-3)
    ),
    "optimization_barrier": lambda x: x * lax.rsqrt(lax.optimization_barrier(mean(x * x)) + 1e-3),
    "name": lambda x: x * checkpoint_name(lax.rsqrt(mean(x * x) + 1e-3), "rstd"),
    "metadata": lambda x: x * lax.rsqrt(with_metadata(mean, x * x) + 1e-3),
}


@pytest.mark.parametrize("name", REQUESTS)
def test_a_request_inside_a_norm_keeps_it(name):
    (row,) = jaxnorm.audit(REQUESTS[name], X).rows
    assert row.status == "kept" and name in row.reason


def test_a_request_on_a_neighbour_ends_the_region():
    def function(x, w):
        y = rms(x)
        z = standard(with_metadata(jnp.add, x, x * w))
        return y * lax.logistic(y, accuracy=HIGHEST), with_metadata(jnp.multiply, z, w)

    assert found(function, X, W) == [["rms_norm"], ["layer_norm"]]


@pytest.mark.parametrize("wrap", [lambda f: f, jax.checkpoint], ids=["flat", "around a body"])
def test_a_backend_that_is_chosen_inside_holds(wrap):
    def function(x):
        with jaxnorm.use_backend("autodiff"):
            y = wrap(rms)(x)
        return standard(jnp.sin(y))

    with jaxnorm.use_backend("xla"):
        assert backends_of(function, X) == ["autodiff", "xla"]


def test_a_later_floor_does_not_change_the_norm():
    def function(x, mask):
        return x / jnp.sqrt(jnp.mean(x * x, where=mask)) / jnp.maximum(mask.sum(), 1)

    assert_close(jaxnorm.fuse(function)(W, W > 0), function(W, W > 0))


def test_64_bit_mode_inside_the_function():
    def function(x):
        with jax.enable_x64(True):
            y = rms(x.astype("float64")).astype("float32")
        return standard(y)

    assert_close(jaxnorm.fuse(function)(X), function(X), floor=1)
    assert_close(jax.jit(jaxnorm.fuse(function))(X), function(X), floor=1)


def test_a_product_with_another_dtype():
    def function(x):
        y = rms(x)
        return lax.mul(y, lax.logistic(y), out_dtype=jnp.int32)

    np.testing.assert_array_equal(jaxnorm.fuse(function)(X), function(X))


@jax.tree_util.register_pytree_node_class
class Box:
    """A pytree that hands out the entries of its own dict."""

    def __init__(self, entries):
        self.entries = entries

    def tree_flatten(self):
        return [self.entries["mean"]], None

    @classmethod
    def tree_unflatten(cls, _, children):
        return cls({"mean": children[0]})


def test_updates_to_arguments_are_kept():
    def function(x, state, log, plain):
        state["mean"] = state["mean"] + x.mean()
        del state["old"]
        log.append({"y": (y := rms(x))})
        plain.last, plain.calls = y, plain.calls + 1
        return SimpleNamespace(y=y), state

    state, log, plain = {"old": W, "mean": W}, [W], SimpleNamespace(calls=0, last=None)
    jaxnorm.audit(function, X, state, log, plain)
    assert (list(state), len(log), plain.calls, plain.last) == (["old", "mean"], 1, 0, None)
    result, returned = jaxnorm.fuse(function)(X, state, log, plain)
    assert returned is state and log[0] is W and plain.calls == 1
    assert_close(state, {"mean": W + X.mean()})
    assert_close([result.y, log[1]["y"], plain.last], [rms(X)] * 3)


def test_an_update_that_cannot_be_kept_is_refused():
    def function(x, box):
        box.entries["mean"] = rms(x)

    with pytest.raises(TypeError, match="would be lost"):
        jaxnorm.fuse(function)(X, Box({"mean": W}))


def test_a_keras_model_stays_whole():
    import keras

    model = keras.Sequential([keras.Input((8, 8)), keras.layers.BatchNormalization()])
    before = model.get_weights()
    assert found(model, X, training=True) == [["batch_norm", "scale", "bias"]]
    assert_close(model.get_weights(), before, 0)


def test_an_error_leaves_the_arguments_whole():
    def function(x, plain):
        plain.last = rms(x)
        raise KeyError

    plain = SimpleNamespace(last=W)
    with pytest.raises(KeyError):
        jaxnorm.fuse(function)(X, plain)
    assert plain.last is W


def test_values_that_pass_through_are_untouched():
    stamps, wide = np.array([1700000000123]), np.array([0.1])
    function = jaxnorm.fuse(lambda x, stamps, wide: (rms(x), stamps, stamps // 1000, wide))
    _, same, seconds, still_wide = function(X, stamps, wide)
    assert same is stamps and seconds == 1700000000 and still_wide is wide


@pytest.mark.parametrize("name", ["large", "whole", "with a neighbour", "no jit"])
def test_a_new_float_compiles_nothing(name):
    inner = jax.jit(lambda x, t, epsilon: x * lax.rsqrt(mean(x * x) + epsilon) * t)
    large = jax.jit(lambda x, t, epsilon: jnp.sin(inner(x, t, epsilon)))
    function = {
        "large": lambda x, t: large(x, t, 1e-3),
        "whole": lambda x, t: inner(x, t, 1e-3),
        "with a neighbour": lambda x, t: inner(x, t, 1e-3) + x,
        "no jit": lambda x, t: rms(x) * t,
    }[name]
    fused = jaxnorm.fuse(function)
    fused(X, 0.5)
    with compilations() as compiled:
        results = [fused(X, t) for t in (0.25, 0.75)]
    assert not compiled
    assert_close(results[1], function(X, 0.75), floor=1)


def test_each_batch_is_freed_at_once(patches):
    def function(x, batch):
        return jax.jit(lambda x: jnp.sin(rms(x) + batch.value))(x)

    fused, alive = jaxnorm.fuse(function), []
    gc.disable()
    try:
        for i in range(3):
            batch = SimpleNamespace(value=X + i)
            alive.append(weakref.ref(batch.value))
            fused(X, batch)
        assert [ref() is not None for ref in alive] == [False, False, True]
    finally:
        gc.enable()


def exported(function, x, shape):
    like = jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), x.dtype)
    assert [row.status for row in jaxnorm.audit(function, like).rows] == ["fused"]
    return jax.export.export(jax.jit(jaxnorm.fuse(function)))(like).call(x)


def test_an_export_computes_what_was_trained():
    x = jnp.full((2, 64), 300, "float16")
    np.testing.assert_array_equal(exported(rms, x, "b, 64"), np.ones((2, 64)))


SYMBOLIC = {
    "rows": (lambda x: standard(x.reshape(-1, 8)) * W, "b, 8, 8"),
    "two symbols": (lambda x: standard(x).reshape(-1, 8) * W, "b, t, 8"),
    "averaged": (lambda x: standard(x, (0, 1)), "b, t, 8"),
    "groups": (lambda x: nn.GroupNorm(2, use_scale=False, use_bias=False).apply({}, x), "b, t, 8"),
    "masked": (lambda x: jax.nn.standardize(x, (0, 1), where=x[:, :1, :1] > -9), "b, 2*t, 8"),
}


@pytest.mark.pairwise(most=2)
@pytest.mark.parametrize("name", SYMBOLIC)
def test_symbolic_sizes(name):
    function, shape = SYMBOLIC[name]
    assert_close(exported(function, X, shape), function(X), floor=1)


def test_symbolic_sizes_that_share_unknown_factors():
    def function(x):
        y = x.reshape(-1, 11)
        return x * lax.rsqrt(mean(y * y) + 1e-3).repeat(11, 1).reshape(x.shape)

    like = jax.ShapeDtypeStruct(jax.export.symbolic_shape("11*b, 13"), "float32")
    (row,) = jaxnorm.audit(function, like).rows
    assert "symbolic" in row.reason


@on_devices
def test_group_norm_on_an_explicit_mesh_has_a_row():
    layer = nn.GroupNorm(2)
    variables = layer.init(KEY, X)
    with jax.set_mesh(jax.make_mesh((2, 2), ("a", "b"))):
        (row,) = jaxnorm.audit(layer.apply, variables, jax.device_put(X, P("a"))).rows
    assert row.status == "fused" or "reshard" in row.reason


@pytest.mark.parametrize("flag", ["jax_remat3", "jax_custom_jvp3"])
def test_under_jaxs_newer_primitives(flag):
    def function(x, w):
        return jax.checkpoint(lambda x: jax.nn.relu(rms(x) * w))(x)

    if flag not in jax.config.values:
        pytest.skip(f"this JAX has no {flag}")
    jax.config.update(flag, True)
    try:
        assert found(function, X, W) == [["rms_norm", "scale", "relu"]]
        assert "rsqrt" not in str(jax.make_jaxpr(jaxnorm.fuse(function))(X, W))
        assert_same(function, X, W)
    finally:
        jax.config.update(flag, False)


class Layer(eqx.Module):
    epsilon: jax.Array
    keep: np.ndarray

    def __call__(self, x):
        x = x[self.keep]
        return x * lax.rsqrt(mean(x * x) + self.epsilon)


def test_audit_and_fuse_agree_on_a_callable_pytree():
    layer = Layer(jnp.float32(1e-5), np.array([True, False, True, True]))
    assert found(layer, X) == [["rms_norm"]]
    assert len(backends_of(layer.__call__, X)) == 1


@pytest.mark.parametrize("wrap", [lambda f: f, jax.checkpoint], ids=["flat", "remat"])
@pytest.mark.parametrize("backend", ["auto", "xla"])
def test_the_audit_of_a_fused_gradient(backend, wrap):
    loss = jaxnorm.fuse(lambda x: jnp.sin(wrap(standard)(x)).sum())
    with jaxnorm.use_backend(backend):
        rows = jaxnorm.audit(jax.grad(loss), X).rows
    assert [(row.status, row.layer) for row in rows] == [("fused", "layer_norm")]


def test_float8_that_is_cast_up():
    def function(x):
        return rms(x.astype("float32"))

    x = X.astype("float8_e4m3fn")
    assert found(function, x) == [["rms_norm"]]
    assert_close(jaxnorm.fuse(function)(x), function(x))


@on_devices
@pytest.mark.parametrize("fast", [False, True])
@pytest.mark.parametrize("features", [1, 8])
@pytest.mark.pairwise(most=1)
def test_one_example_a_shard(features, fast):
    layer = nn.BatchNorm(False, axis_name="i", use_fast_variance=fast)
    x = X[:, 0, :features]
    apply = partial(layer.apply, layer.init(KEY, x), mutable="batch_stats")
    mesh = jax.make_mesh((4,), ("i",), (jax.sharding.AxisType.Auto,))
    function = jax.shard_map(apply, mesh=mesh, in_specs=P("i"), out_specs=(P("i"), P()))
    (row,) = jaxnorm.audit(function, x).rows
    assert row.status == "fused" and row.reason == "over 1 values on each shard of i"
    assert_same(function, x)


def test_the_reason_inside_custom_vmap():
    (row,) = jaxnorm.audit(jax.custom_batching.sequential_vmap(lambda x: rms(x)), X).rows
    assert "custom_vmap" in row.reason and "derivative" not in row.reason


def test_what_cloudpickle_stored_of_a_fused_function_still_loads():
    """Such a file holds bytecode, which only the Python that wrote it can read."""
    path = Path(__file__).with_name("saved") / "0.4.0-python{}.{}.pickle".format(*sys.version_info)
    if not path.exists():
        pytest.skip("no file was stored with this Python")
    stored = pickle.loads(path.read_bytes())
    np.testing.assert_array_equal(stored["weights"], [0, 1, 2])
    for name in ("apply_fn", "nnx_fn"):
        with pytest.raises(RuntimeError, match="Fuse it again"):
            stored[name](X)
