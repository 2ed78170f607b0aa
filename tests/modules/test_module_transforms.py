"""The modules inside Flax's transforms and wrappers, and across shards."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from module_support import DROP_INS, FLAX, OURS, Layer, assert_same_types, both_apis, column
from support import assert_close, draw

import jaxnorm.linen
import jaxnorm.nnx

pytestmark = pytest.mark.pairwise(most=2)

X = draw(0, (3, 5, 4), mean=1.0)
KEY = jax.random.key(0)


def compare_libraries(api, observe):
    ours, theirs = jax.jit(lambda: (observe(OURS[api]), observe(FLAX[api])))()
    assert_same_types(ours, theirs)
    assert_close(ours, theirs, floor=1.0)


def linen_step(model):
    variables = model.init(KEY, X)

    def loss(params):
        y, updates = model.apply({**variables, "params": params}, X, mutable=["batch_stats"])
        return jnp.sum(y * X), (y, updates)

    return jax.grad(loss, has_aux=True)(variables["params"])


def nnx_step(model, forward):
    def loss(model):
        y = forward(model, X)
        return jnp.sum(y * X), y

    grads, y = nnx.grad(loss, has_aux=True)(model)
    return y, nnx.to_pure_dict(grads), nnx.to_pure_dict(nnx.state(model, nnx.BatchStat))


@pytest.mark.parametrize("transform", ["scan", "vmap"])
def test_linen_transforms(transform):
    lifted = {"variable_axes": {"params": 0, "batch_stats": 0}, "split_rngs": {"params": True}}

    def observe(library):
        class Block(nn.Module):
            @nn.compact
            def __call__(self, x, _):
                x = library.BatchNorm(False, momentum=0.5)(x)
                return jnp.sin(library.GroupNorm(2)(x)), None

        class Model(nn.Module):
            @nn.compact
            def __call__(self, x):
                if transform == "scan":
                    return nn.scan(nn.remat(Block), length=2, **lifted)()(x, None)[0]
                return nn.vmap(library.BatchNorm, **lifted)(False)(nn.remat(library.RMSNorm)()(x))

        return linen_step(Model())

    compare_libraries("linen", observe)


@pytest.mark.parametrize("transform", ["scan", "vmap"])
def test_nnx_transforms(transform):
    def observe(library):
        @nnx.vmap(axis_size=3)
        def stack():
            rngs = nnx.Rngs(0)
            return nnx.Sequential(
                library.BatchNorm(4, momentum=0.5, rngs=rngs), library.LayerNorm(4, rngs=rngs)
            )

        @nnx.remat
        def block(layers, x):
            return jnp.sin(layers(x))

        scan = nnx.scan(block, in_axes=(0, nnx.Carry), out_axes=nnx.Carry)
        return nnx_step(stack(), scan if transform == "scan" else nnx.vmap(block))

    compare_libraries("nnx", observe)


def test_linen_weight_and_spectral_norm():
    def observe(library):
        class Model(nn.Module):
            @nn.compact
            def __call__(self, x):
                dense = nn.Dense(4, kernel_init=lambda *_: draw(1, (4, 4)))
                inner = nn.Sequential([dense, library.LayerNorm()])
                x = nn.WeightNorm(inner, variable_filter={"kernel", "scale"})(x)
                return nn.SpectralNorm(library.BatchNorm(False))(x, update_stats=True)

        return linen_step(Model())

    compare_libraries("linen", observe)


@pytest.mark.parametrize("wrapper", [nnx.WeightNorm, nnx.SpectralNorm])
def test_nnx_weight_and_spectral_norm(wrapper):
    def observe(library):
        rngs = nnx.Rngs(0)
        linear = nnx.Linear(4, 4, kernel_init=lambda *_: draw(1, (4, 4)), rngs=rngs)
        model = wrapper(nnx.Sequential(linear, library.BatchNorm(4, rngs=rngs)), rngs=rngs)
        return model(X), nnx.to_pure_dict(nnx.state(model, nnx.BatchStat))

    compare_libraries("nnx", observe)


def test_linen_remat_advances_the_state_once():
    layer, x = nn.remat(jaxnorm.linen.BatchRenorm)(False, momentum=0.9), column(1, 3)
    variables = layer.init(KEY, x)

    def loss(x, stats):
        y, updates = layer.apply({**variables, "batch_stats": stats}, x, mutable=["batch_stats"])
        return jnp.sum(y**3), updates["batch_stats"]

    def step(stats, _):
        dx, stats = jax.grad(loss, has_aux=True)(x, stats)
        return stats, (stats["mean"][0], stats["count"], dx)

    _, (means, counts, _) = jax.lax.scan(step, variables["batch_stats"], length=2)
    assert_close([means, counts], [np.array([0.2, 0.38]), np.array([1, 2])])


def test_nnx_remat_advances_the_state_once():
    layer = jaxnorm.nnx.BatchRenorm(1, momentum=0.9, rngs=nnx.Rngs(0))
    step = nnx.jit(nnx.grad(nnx.remat(lambda layer: jnp.sum(layer(column(1, 3)) ** 3))))
    for count, mean in [(1, 0.2), (2, 0.38)]:
        step(layer)
        assert (layer.count[...], layer.mean[0]) == (count, pytest.approx(mean))


def test_nnx_finetunes_stacked_layers():
    stack = nnx.vmap(lambda: jaxnorm.nnx.BatchNorm(1, rngs=nnx.Rngs(0)), axis_size=2)()
    jaxnorm.nnx.start_finetuning(stack)
    step = nnx.jit(nnx.vmap(lambda layer, x: layer(x, finetune=True)))
    for shift in (0, 2):
        step(stack, jnp.stack([column(1, 3), column(5, 7)]) + shift)
    assert_close(stack.mean[...], column(3, 7))


@both_apis
@pytest.mark.parametrize("name", [*DROP_INS, "BatchRenorm"])
def test_init_works_outside_the_mapped_axis(api, name):
    options = {"num_groups": 2} if name == "GroupNorm" else {}
    layer, plain = Layer(api, name, 4, axis_name="i", **options), Layer(api, name, 4, **options)
    assert_same_types(jax.eval_shape(layer.init, X), jax.eval_shape(plain.init, X))
    with pytest.raises(ValueError, match="not a mapped axis"):
        jax.eval_shape(layer.run, X)


@both_apis
@pytest.mark.parametrize("name", ["BatchNorm", "RMSNorm"])
def test_shards_share_their_statistics(api, name):
    def observe(library):
        layer = Layer(api, name, 4, library={api: library}, axis_name="i")
        return jax.vmap(layer.run, axis_name="i")(X)

    compare_libraries(api, observe)


@both_apis
def test_groups_of_shards(api):
    layer = Layer(api, "BatchNorm", 1, momentum=0, axis_name="i", axis_index_groups=[[0, 2], [1]])
    shards = jnp.stack([column(1, 3), column(10, 20), column(5, 7)])
    _, after = jax.jit(jax.vmap(layer.run, axis_name="i"))(shards)
    assert_close(after["batch_stats"]["mean"], column(4, 15, 4))
