"""A patched linen model equals the original, whatever Flax machinery it uses inside."""

import random

import jax
import jax.numpy as jnp
import pytest
from flax import linen as nn
from support import assert_close, draw

import jaxnorm
from jaxnorm.linen import patch

X, KEY = draw(0, (6, 4), mean=1.0), jax.random.key(0)


def add_a_parameter(method, args, kwargs, context):
    y = method(*args, **kwargs)
    if isinstance(context.module, nn.LayerNorm):
        y += context.module.param("offset", nn.initializers.ones, ())
    return y


def freeze(method, args, kwargs, context):
    if isinstance(context.module, nn.BatchNorm):
        kwargs = kwargs | {"use_running_average": True}
    return method(*args, **kwargs)


def square_the_input(method, args, kwargs, context):
    is_norm = isinstance(context.module, nn.LayerNorm | nn.BatchNorm)
    return context.orig_method(args[0] ** 2, **kwargs) if is_norm else method(*args, **kwargs)


class Norms(nn.Module):
    @nn.compact
    def __call__(self, x):
        self.sow("intermediates", "input", x)
        return nn.BatchNorm()(jnp.sin(nn.LayerNorm()(x)), use_running_average=False)


class Model(nn.Module):
    interceptors: tuple
    lift: object

    @nn.compact
    def __call__(self, x):
        first, second = self.interceptors
        with nn.intercept_methods(first), nn.intercept_methods(second):
            return self.lift(Norms)(name="norms")(x)


@pytest.mark.parametrize("seed", range(3))
def test_interceptors_of_the_models_own(seed):
    interceptors = [freeze, square_the_input, lambda method, a, k, _: method(*a, **k)]
    first, second = (add_a_parameter, freeze)[seed % 2], interceptors[(seed + 2) % 3]
    model = Model((first, second), random.Random(seed).choice([nn.remat, lambda cls: cls]))

    def run(model):
        variables = model.init(KEY, X)
        return variables, model.apply(variables, X, mutable=True)

    assert_close(jax.jit(lambda: run(patch(model)))(), jax.jit(lambda: run(model))())
    assert len(jaxnorm.explain(patch(model).init, KEY, X)) == 2


def test_a_record_of_the_constructors_arguments_stays():
    class Configured(Norms):
        width: int = 1

    construct = Configured.__init__

    def recording(self, **options):
        object.__setattr__(self, "config", options)
        construct(self, **options)

    Configured.__init__ = recording
    assert patch(Configured(width=3)).config == {"width": 3}
