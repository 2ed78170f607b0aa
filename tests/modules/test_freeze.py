"""`freeze` reaches every kind of running statistics."""

import pickle

import jax
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from module_support import column
from pickled_classes import NnxSubclass
from support import assert_close

import jaxnorm.linen
import jaxnorm.nnx

X = column(1, 3)


class Calling(nnx.BatchNorm):
    activation = "not ours"

    def __call__(self, x):
        return super().__call__(x, use_running_average=False)


def bridged(module):
    return nnx.bridge.ToNNX(module, rngs=nnx.Rngs(0)).lazy_init(X)


LAYERS = {
    "flax": lambda: nnx.BatchNorm(1, rngs=nnx.Rngs(0)),
    "subclass": lambda: NnxSubclass(1, rngs=nnx.Rngs(0)),
    "own call": lambda: Calling(1, rngs=nnx.Rngs(0)),
    "renorm": lambda: jaxnorm.nnx.BatchRenorm(1, rngs=nnx.Rngs(0)),
    "running": lambda: jaxnorm.nnx.RunningNorm(1),
    "bridged flax": lambda: bridged(nn.Sequential([nn.BatchNorm(False)])),
    "bridged ours": lambda: bridged(jaxnorm.linen.BatchNorm(False)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_frozen_layer_evaluates_in_training_until_it_is_thawed(name):
    layer = LAYERS[name]()
    options = {"mutable": ["batch_stats"]} if "bridged" in name else {}
    call = nnx.jit(lambda layer: layer(X, **options))
    before = jax.tree.map(np.array, nnx.state(layer, nnx.BatchStat))
    jaxnorm.nnx.freeze(nnx.List([layer]))
    if not options:
        layer = pickle.loads(pickle.dumps(layer))
    layer.train()
    assert_close(call(layer), X)
    assert_close(nnx.state(layer, nnx.BatchStat), before, 0)
    layer.set_attributes(frozen=False)
    assert_close(call(layer), column(-1, 1))


def test_what_cannot_be_frozen_is_refused():
    class Mine(nnx.Module):
        def __init__(self):
            self.mean, self.var = nnx.BatchStat(X), nnx.BatchStat(X)

    model = nnx.List([LAYERS["flax"](), Mine()])
    with pytest.raises(ValueError, match="at 1 is a hand-written Mine"):
        jaxnorm.nnx.freeze(model)
    assert type(model[0]) is nnx.BatchNorm
    with pytest.raises(ValueError, match="no running statistics"):
        jaxnorm.nnx.freeze(nnx.LayerNorm(1, rngs=nnx.Rngs(0)))
