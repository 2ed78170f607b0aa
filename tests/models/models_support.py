"""What the tests of fused models share. They have the same few norms, since each is checked."""

import copy
import pickle
import pickletools

import jax
import jax.numpy as jnp
import optax
from support import assert_close, draw

import jaxnorm

KEY, X = jax.random.key(0), draw(0, (16, 8), mean=0.5)
SGD = optax.sgd(0.05, momentum=0.5)
STEPS = 20


def error(y):
    return jnp.mean((y - jnp.sin(X)) ** 2)


def assert_trains_alike(ours, theirs):
    """Each is a run's losses, and then its state."""
    assert len(ours[0]) == STEPS and ours[0][-1] < 0.9 * ours[0][0]
    assert_close(ours, theirs, floor=1)


def layers(function, *args, **kwargs):
    """The norms that run on jaxnorm."""
    return [choice.layer for choice in jaxnorm.explain(function, *args, **kwargs)]


def assert_on_kernels(function, *args, **kwargs):
    """Needs the `kernels` fixture."""
    choices = jaxnorm.explain(function, *args, **kwargs)
    assert [(c.layer, c.backend) for c in choices] == [("batch_norm", "cpu"), ("layer_norm", "cpu")]


def pickled(value, dumps=pickle.dumps):
    data = dumps(value)
    words = [word for _, word, _ in pickletools.genops(data) if isinstance(word, str)]
    assert {word for word in words if "jaxnorm" in word} <= {"jaxnorm"}
    return pickle.loads(data)


COPIES = [pickled, copy.copy, copy.deepcopy]


def assert_exports(fused, original):
    """Both are functions of a batch."""
    batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 8"), "float32")
    exported = jax.export.export(jax.jit(fused))(batch)
    assert "jaxnorm_fused" in exported.mlir_module()
    restored = jax.export.deserialize(exported.serialize())
    assert_close(restored.call(X[:5]), jax.jit(original)(X[:5]), floor=1)
