import dataclasses
import functools
import inspect

import jax
import pytest
from flax import linen as nn
from models_support import COPIES, X, assert_exports, error, layers
from support import assert_close

from jaxnorm import fuse


def norm(x, scale=1.0):
    """Standardizes."""
    return jax.nn.standardize(x) * scale


@fuse
def decorated(x):
    return norm(x)


@dataclasses.dataclass
class Holder:
    scale: object

    def __call__(self, x):
        return norm(x, self.scale)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Tree(Holder):
    pass


def test_it_equals_one_that_is_made_again_so_jit_does_not_trace_again():
    traces = []
    run = jax.jit(lambda fn, x: traces.append(fn) or fn(x), static_argnums=0)
    run.trace(fuse(norm), X), run.trace(fuse(norm), X)
    assert traces == [fuse(fuse(norm))] and fuse(norm) not in (norm, decorated)
    assert (fuse(norm).__doc__, inspect.signature(fuse(norm))) == (
        norm.__doc__,
        inspect.signature(norm),
    )


@pytest.mark.parametrize("duplicate", COPIES)
@pytest.mark.parametrize("fn", [fuse(norm), decorated, fuse(Tree(X[0]))])
@pytest.mark.pairwise(most=3)
def test_a_copy_is_fused(fn, duplicate):
    assert layers(duplicate(fn), X) == ["layer_norm"]


@pytest.mark.exhaustive
def test_it_exports():
    assert_exports(fuse(norm), norm)


def test_a_callable_pytree_still_trains():
    gradient = jax.jit(jax.grad(lambda model: error(model(X))))
    model = fuse(Tree(X[0]))
    model.scale = X[1]
    assert_close(gradient(model).scale, gradient(Tree(X[1])).scale, floor=1)


def test_another_object_with_arrays_is_refused():
    with pytest.raises(TypeError, match="a Holder holds arrays"):
        fuse(Holder(X[0]))
    with pytest.raises(TypeError, match=r"model.scale = jaxnorm.fuse\(model.scale\)"):
        fuse(Holder(nn.LayerNorm()))
    for fn in (Holder(2.0), Holder(X[0]).__call__, jax.jit(functools.partial(norm, scale=X[0]))):
        assert layers(fuse(fn), X) == ["layer_norm"]
