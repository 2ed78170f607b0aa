"""Every module's variables survive each usual way of saving them."""

import pickle

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import linen as nn
from flax import nnx, serialization
from support import assert_close, draw

import jaxnorm.linen
import jaxnorm.nnx

X, KEY = draw(0, (6, 3, 4)), jax.random.key(0)
WRAPPERS = {"WeightNorm": {}, "SpectralNorm": {}, "WeightStandardization": {"use_scale": True}}
MODULES = [name for name in jaxnorm.nnx.__all__ if name[0].isupper() and "Norm" in name]
MODULES = sorted({*MODULES, "BatchRenorm", *WRAPPERS} - {"LocalResponseNorm"})


def make(name, library=jaxnorm.nnx):
    rngs = nnx.Rngs(0)
    if name in WRAPPERS:
        return getattr(library, name)(nnx.Linear(4, 3, rngs=rngs), rngs=rngs, **WRAPPERS[name])
    return getattr(library, name)(4, *([2] if name == "GroupNorm" else []), rngs=rngs)


def values(layer):
    return [np.asarray(leaf) for leaf in jax.tree.leaves(nnx.state(layer))]


def changed(layer):
    nnx.update(layer, jax.tree.map(lambda a: a + 2, nnx.state(layer)))
    return layer


def through_orbax(tree, folder, like=None):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "saved", tree)
        checkpointer.wait_until_finished()
        return checkpointer.restore(folder / "saved", like)


def through_msgpack(tree, *_):
    return serialization.msgpack_restore(serialization.to_bytes(tree))


WAYS = {
    "orbax": lambda state, folder: through_orbax(nnx.to_pure_dict(state), folder),
    "msgpack": lambda state, _: through_msgpack(nnx.to_pure_dict(state)),
    "pickle": lambda state, _: pickle.loads(pickle.dumps(state)),
}


@pytest.mark.parametrize("way", WAYS)
def test_nnx_state(way, tmp_path):
    def model():
        return nnx.Dict({name: make(name) for name in MODULES})

    saved, fresh = changed(model()), model()
    nnx.update(fresh, WAYS[way](nnx.state(saved), tmp_path))
    assert_close(values(fresh), values(saved), 0)


@pytest.mark.parametrize("name", ["WeightNorm", "SpectralNorm"])
@pytest.mark.parametrize("way", WAYS)
def test_flaxs_wrappers_load_with_their_tuples_for_keys(name, way, tmp_path):
    """0.2.0 had those keys too."""
    saved, fresh = changed(make(name, nnx)), make(name)
    nnx.update(fresh, WAYS[way](nnx.state(saved), tmp_path))
    assert_close(values(fresh), values(saved), 0)
    assert_close(fresh(X), saved(X))


def test_orbax_restores_tuples_for_keys_into_our_state(tmp_path):
    saved, fresh = changed(make("SpectralNorm", nnx)), make("SpectralNorm")
    nnx.update(fresh, through_orbax(nnx.state(saved), tmp_path, nnx.state(fresh)))
    assert_close(values(fresh), values(saved), 0)
    assert_close(
        fresh.batch_stats["('kernel', 'u')"][...], saved.batch_stats["kernel", "u"][...], 0
    )


@pytest.mark.parametrize("name", WRAPPERS)
def test_a_boxed_linen_kernel(name):
    def wrapper(initializer):
        layer = nn.Dense(3, kernel_init=initializer)
        return getattr(jaxnorm.linen, name)(layer, **WRAPPERS[name])

    call = {"update_stats": False} if name == "SpectralNorm" else {}
    boxed = wrapper(nn.with_partitioning(nn.initializers.normal(), (None, "model")))
    variables = jax.jit(lambda: boxed.init(KEY, X, **call))()
    apply = jax.jit(lambda variables: boxed.apply(variables, X, **call))
    assert_close(apply(through_msgpack(nn.unbox(variables))), apply(variables))
