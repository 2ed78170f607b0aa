"""One way to build and call a layer, in linen or in NNX."""

import flax.linen
import flax.nnx
import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import jaxnorm.linen
import jaxnorm.nnx

OURS = {"linen": jaxnorm.linen, "nnx": jaxnorm.nnx}
FLAX = {"linen": flax.linen, "nnx": flax.nnx}
DROP_INS = ["BatchNorm", "LayerNorm", "RMSNorm", "GroupNorm", "InstanceNorm"]

both_apis = pytest.mark.parametrize("api", OURS)


class Layer:
    """A layer as pure functions of linen-style variables. `features` is NNX's first argument."""

    def __init__(self, api, name, features=None, *, library=OURS, **options):
        self.api, self.kind, self.options = api, getattr(library[api], name), options
        self.arguments = () if features is None else (features,)
        if api == "linen" and name.startswith("Batch"):
            self.training = {"use_running_average": False}
        else:
            self.training = {}

    def build(self):
        if self.api == "linen":
            return self.kind(**self.options)
        return self.kind(*self.arguments, rngs=nnx.Rngs(0), **self.options)

    def init(self, x):
        if self.api == "linen":
            return self.build().init(jax.random.key(0), x, **self.training)
        return as_variables(self.build())

    def apply(self, variables, x, **call):
        """`y` and all variables afterwards. The default is to train."""
        module = self.build()
        if self.api == "linen":
            mutable = ["batch_stats", "finetune"]
            y, updates = module.apply(variables, x, mutable=mutable, **self.training | call)
            return y, {**variables, **updates}
        if call.get("finetune"):
            jaxnorm.nnx.start_finetuning(module)
        for collection, values in variables.items():
            for name, value in values.items():
                attribute = "finetune_count" if collection == "finetune" else name
                getattr(module, attribute).set_value(value)
        return module(x, **call), as_variables(module)

    def run(self, x, **call):
        """`apply` on fresh variables, compiled."""
        return jax.jit(lambda x: self.apply(self.init(x), x, **call))(jnp.asarray(x))


def as_variables(module):
    variables = {}
    kinds = {nnx.Param: "params", nnx.BatchStat: "batch_stats"}
    for (name,), variable in nnx.to_flat_state(nnx.state(module, nnx.Variable)):
        collection = kinds.get(type(variable), "finetune")
        variables.setdefault(collection, {})[name.removeprefix("finetune_")] = variable[...]
    return variables


def column(*values, dtype="float32"):
    """A batch with one channel."""
    return jnp.array(values, dtype)[:, None]


def assert_same_types(actual, expected):
    def describe(tree):
        return jax.tree.map(lambda leaf: (leaf.shape, str(leaf.dtype)), tree)

    assert describe(actual) == describe(expected)


def nested_layer(api, name, x):
    """The first variables of a wrapper or of `RunningNorm`, and a training call of them."""
    kind, is_running = getattr(OURS[api], name), name == "RunningNorm"
    if api == "linen":
        layer = kind(False) if is_running else kind(flax.linen.Dense(3))
        call = {"update_stats": True} if name == "SpectralNorm" else {}
        return layer.init(jax.random.key(0), x, **call), lambda v: layer.apply(
            v, x, mutable="batch_stats", **call
        )
    rngs = nnx.Rngs(0)
    graphdef, state = nnx.split(kind(4 if is_running else nnx.Linear(4, 3, rngs=rngs), rngs=rngs))

    def apply(state):
        layer = nnx.merge(graphdef, state, copy=True)
        return layer(x), nnx.state(layer)

    return state, apply


def by_path(tree):
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
    }
