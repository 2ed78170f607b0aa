"""Inputs that trip other libraries' modules."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from module_support import FLAX, Layer, both_apis, column
from support import assert_close, draw

import jaxnorm.nnx

Z = np.array([-3, -1, 1, 3]) / np.sqrt(5 + 4e-5)


@both_apis
def test_mean_far_above_the_spread(api):
    y, _ = Layer(api, "BatchNorm", 1).run(column(10000, 10001, 10002, 10003))
    assert_close(y[:, 0], Z)


@both_apis
def test_statistics_that_overflow_half_precision(api):
    layer = Layer(api, "BatchNorm", 1, dtype=jnp.float16, var_init=90000.0)
    y, _ = layer.run(column(300, dtype="float16"), use_running_average=True)
    assert (y, y.dtype) == (1, jnp.float16)


@both_apis
def test_statistics_are_not_rounded_to_the_dtype(api):
    layer = Layer(api, "BatchNorm", 1, dtype=jnp.bfloat16, mean_init=100.25, var_init=0.0625)
    y, _ = layer.run(column(100, 100.5, dtype="bfloat16"), use_running_average=True)
    assert_close(y, column(-1, 1, dtype="bfloat16"))


@both_apis
def test_small_updates_are_not_rounded_away(api):
    options = {"force_float32_reductions": False} if api == "linen" else {}
    layer = Layer(api, "BatchNorm", 1, momentum=0.999, param_dtype=jnp.bfloat16, **options)
    x = column(-2, 2, dtype="bfloat16")
    after = jax.lax.fori_loop(0, 1000, lambda _, v: layer.apply(v, x)[1], layer.init(x))
    assert after["batch_stats"]["var"] == pytest.approx(2.897, abs=1e-3)


@both_apis
def test_statistics_are_as_wide_as_the_input(api, x64):
    y, after = Layer(api, "BatchNorm", 1).run(column(1, 3, dtype="float64"))
    assert (y.dtype, after["batch_stats"]["mean"].dtype) == (jnp.float64, jnp.float64)


@both_apis
def test_strict_promotion(api):
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        for dtype in ("bfloat16", "int32"):
            y, _ = jax.eval_shape(Layer(api, "BatchRenorm", 1).run, column(1, 3, dtype=dtype))
            assert y.dtype == jnp.float32


@both_apis
def test_nan_in_padding(api):
    layer, x, mask = Layer(api, "BatchNorm", 1), column(1, 3, np.nan), column(1, 1, 0)

    def loss(x, variables):
        y = layer.apply(variables, x, mask=mask)[0][:2]
        return jnp.sum(y**3), y

    grads, y = jax.jit(jax.grad(loss, (0, 1), has_aux=True))(x, layer.init(x))
    assert_close(y, column(-1, 1))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(grads))


@both_apis
@pytest.mark.parametrize(
    ("x", "mask"),
    [(np.zeros((0, 1)), None), ([[1.0], [3.0]], False), ([[1.0], [np.inf]], None)],
    ids=["empty", "masked", "overflowed"],
)
def test_a_useless_batch_leaves_the_state(api, x, mask):
    stats = Layer(api, "BatchRenorm", 1).run(x, mask=mask)[1]["batch_stats"]
    assert stats == {"mean": 0, "var": 1, "count": 0}


@both_apis
def test_group_norm_broadcasts_a_float_mask(api):
    x, mask = draw(0, (1, 3, 4)), np.array([[[1.0], [1.0], [0.0]]])
    flax = Layer("linen", "GroupNorm", library=FLAX, num_groups=2)
    expected = flax.run(x, mask=np.broadcast_to(mask > 0, x.shape))
    assert_close(Layer(api, "GroupNorm", 4, num_groups=2).run(x, mask=mask), expected)


def test_nnx_group_norm_on_other_axes():
    x, options = draw(0, (2, 3, 5, 4)), {"num_groups": 2, "reduction_axes": (2, 3)}
    expected = Layer("linen", "GroupNorm", library=FLAX, **options).run(x)
    assert_close(Layer("nnx", "GroupNorm", 4, **options).run(x), expected)


@both_apis
def test_input_that_the_dtype_cannot_hold(api):
    y, _ = Layer(api, "RMSNorm", 4, dtype=jnp.float16).run(np.array([2e5, 30, -70, 10], "float32"))
    assert_close(y, np.array([2, 3e-4, -7e-4, 1e-4]), dtype="float16")


@both_apis
def test_averaged_state_trains_and_keeps_its_dtype(api):
    layer, x = Layer(api, "BatchRenorm", 1), column(1, 3)
    first = layer.init(x)
    averaged = optax.incremental_update(layer.run(x)[1], first, 0.5)
    _, after = jax.jit(layer.apply)(averaged, x)
    assert_close(after["batch_stats"]["count"], np.float32(1.5))


@both_apis
def test_a_full_counter_keeps_renorms_limits_open(api):
    layer, x = Layer(api, "BatchRenorm", 1), column(90, 110)
    variables = layer.init(x)
    variables["batch_stats"]["count"] = jnp.int32(2**31 - 1)
    y, after = jax.jit(layer.apply)(variables, x)
    assert_close((y, after["batch_stats"]["count"]), (column(2, 8), np.int32(2**31 - 1)))


@both_apis
def test_ghost_batches(api):
    layer = Layer(api, "BatchNorm", 1, virtual_batch_size=2)
    y, variables = jax.jit(lambda: layer.apply(layer.init(column(0)), column(1, 3, 10, 14)))()
    assert_close(y, column(-1, 1, -1, 1))
    assert layer.apply(variables, column(1, 2, 3), use_running_average=True)[0].shape == (3, 1)


@both_apis
@pytest.mark.parametrize("name", ["BatchNorm", "BatchRenorm"])
def test_a_frozen_layer_ignores_the_mode(api, name):
    layer, x = Layer(api, name, 1, frozen=True), column(1, 3)
    y, after = layer.run(x, use_running_average=False)
    assert_close(y, x)
    assert_close(after, layer.init(x), tolerance=0)


def test_train_does_not_thaw_a_frozen_layer():
    model, x = nnx.Sequential(jaxnorm.nnx.BatchNorm(1, rngs=nnx.Rngs(0))), column(1, 3)
    model.set_attributes(frozen=True)
    model.train()
    assert_close(model(x), x)
    assert model.layers[0].mean[...] == 0


def test_a_frozen_linen_layer_needs_no_mode_and_nothing_mutable():
    layer, x = jaxnorm.linen.BatchNorm(frozen=True), column(1, 3)
    assert_close(layer.apply(layer.init(jax.random.key(0), x), x), x)
