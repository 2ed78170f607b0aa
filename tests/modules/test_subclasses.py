"""A user's subclass keeps its own fields and decorators."""

import functools
import inspect

import jax
import jax.numpy as jnp
import pytest
from flax import linen as nn
from flax import nnx
from support import assert_close, draw

import jaxnorm.linen
import jaxnorm.nnx

X, KEY = draw(0, (2, 4, 4)), jax.random.key(0)


@pytest.mark.parametrize(("name", "value"), [("axis", 1), ("activation", "relu")])
@pytest.mark.parametrize("is_field", [True, False])
def test_a_linen_field_is_not_read_as_our_option(name, value, is_field):
    def call(self, x):
        return jaxnorm.linen.LayerNorm.__call__(self, x)

    own = {name: value, "__annotations__": {name: type(value)} if is_field else {}}
    layer = type("Mine", (jaxnorm.linen.LayerNorm,), own | {"__call__": call})()
    with pytest.raises(TypeError, match=f"its own {name}.*Rename"):
        layer.init(KEY, X)


def test_a_subclass_may_still_choose_our_options():
    class Preset(jaxnorm.linen.LayerNorm):
        activation: str = "relu"

    class Doubling(jaxnorm.linen.LayerNorm):
        def __call__(self, x):
            return 2 * super().__call__(x)

    class NnxDoubling(jaxnorm.nnx.LayerNorm):
        def __init__(self):
            super().__init__(4, activation="relu", rngs=nnx.Rngs(0))

        def __call__(self, x):
            return 2 * super().__call__(x)

    y = nn.relu(jax.nn.standardize(X, epsilon=1e-6))
    assert_close(nn.remat(Preset)().init_with_output(KEY, X)[0], y, floor=1)
    assert_close(Doubling(activation="relu").init_with_output(KEY, X)[0], 2 * y, floor=1)
    assert_close(NnxDoubling()(X), 2 * y, floor=1)


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize(("name", "value"), [("axis", 1), ("activation", "silu")])
def test_an_nnx_attribute_is_not_read_as_our_option(when, name, value):
    class Mine(jaxnorm.nnx.GroupNorm):
        def __init__(self):
            if when == "before":
                setattr(self, name, value)
            super().__init__(4, 2, rngs=nnx.Rngs(0))
            if when == "after":
                setattr(self, name, value)

        def __call__(self, x):
            return super().__call__(x)

    with pytest.raises(TypeError, match=f"its own {name}.*Rename"):
        Mine()


def test_an_rms_norm_with_a_bias_of_its_own():
    def make(base):
        class Shifted(base):
            def __init__(self):
                super().__init__(4, rngs=nnx.Rngs(0))
                self.bias = nnx.Param(jnp.ones(4))

            def __call__(self, x):
                return super().__call__(x) + self.bias[...]

        return Shifted()

    assert_close(make(jaxnorm.nnx.RMSNorm)(X), make(nnx.RMSNorm)(X), floor=1)


def test_patch_keeps_a_decorator():
    call = inspect.unwrap(nn.LayerNorm.__call__)

    @functools.wraps(call)
    def negated(self, x):
        return -call(self, x)

    model = nn.Sequential([type("Mine", (nn.LayerNorm,), {"__call__": negated})(), nn.RMSNorm()])
    y, variables = model.init_with_output(KEY, X)
    assert_close(jaxnorm.linen.patch(model).apply(variables, X), y, floor=1)
