"""Checkpoints pass between Flax and jaxnorm, and from earlier releases to this one."""

import json
import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import linen as nn
from flax import nnx
from module_support import FLAX, OURS, Layer, assert_same_types, both_apis, by_path, nested_layer
from support import assert_close, draw

import jaxnorm

X, TARGET = draw(0, (6, 5, 4), mean=1.0), draw(1, (6, 5, 4))
SAVED = sorted(Path(__file__).with_name("saved").glob("*.json"))
NESTED = [path for path in SAVED if "linen" in json.loads(path.read_text())]


def array(record):
    return np.array(record["values"], record["dtype"]) if "values" in record else record


def linen_model(library):
    """The first state, and a function from a state to the output and the next state."""

    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):  # the variables' names come from the layers' classes
            norms = [library.LayerNorm(), library.RMSNorm(), library.InstanceNorm()]
            for norm in [*norms, library.GroupNorm(2), library.BatchNorm(False, momentum=0.5)]:
                x = x + jnp.tanh(norm(x))
            return x

    def forward(state):
        y, updates = Model().apply(state, X, mutable=["batch_stats"])
        return y, updates["batch_stats"]

    return jax.jit(Model().init)(jax.random.key(0), X), forward


def nnx_model(library):
    rngs = nnx.Rngs(0)
    kinds = [library.LayerNorm, library.RMSNorm, library.InstanceNorm, library.BatchNorm]
    norms = nnx.List([library.GroupNorm(4, 2, rngs=rngs), *(kind(4, rngs=rngs) for kind in kinds)])
    graphdef, params, stats = nnx.split(norms, nnx.Param, nnx.BatchStat)

    def forward(state):
        x, norms = X, nnx.merge(graphdef, state["params"], state["batch_stats"], copy=True)
        for norm in norms:
            x = x + jnp.tanh(norm(x))
        return x, nnx.state(norms, nnx.BatchStat)

    return {"params": params, "batch_stats": stats}, forward


def trainer(api, library):
    first, forward = {"linen": linen_model, "nnx": nnx_model}[api](library[api])

    @jax.jit
    def step(state):
        def loss(params):
            y, stats = forward({**state, "params": params})
            return jnp.mean((y - TARGET) ** 2), stats

        (value, stats), grads = jax.value_and_grad(loss, has_aux=True)(state["params"])
        params = jax.tree.map(lambda p, g: p - 0.2 * g, state["params"], grads)
        return {"params": params, "batch_stats": stats}, value

    def train(state):
        state, first_loss = step(state)
        state, second_loss = step(state)
        assert second_loss < first_loss
        return state, [first_loss, second_loss]

    return first, train


@both_apis
def test_orbax_round_trip(api, tmp_path):
    (flax_first, flax_train), (our_first, our_train) = trainer(api, FLAX), trainer(api, OURS)

    def through_disk(state, name, like):
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(tmp_path / name, state)
            checkpointer.wait_until_finished()
            return checkpointer.restore(tmp_path / name, like)

    reference, _ = flax_train(through_disk(flax_first, "start", flax_first))
    ours = our_train(through_disk(reference, "from_flax", our_first))
    reference = flax_train(reference)
    assert_close(ours, reference)
    assert_close(flax_train(through_disk(ours[0], "back", flax_first)), flax_train(reference[0]))


@both_apis
@pytest.mark.parametrize("path", [p for p in SAVED if p not in NESTED], ids=lambda path: path.stem)
def test_saved_variables_still_open(api, path):
    saved = json.loads(path.read_text(), object_hook=array)
    layer = Layer(api, saved["layer"], saved["num_features"], **saved["options"])
    x, variables = saved["x"], saved["variables"]
    assert_same_types(jax.eval_shape(layer.init, x), variables)
    assert_close(jax.jit(layer.apply)(variables, x), (saved["y"], saved["variables_after"]))


@both_apis
def test_every_module_has_saved_variables(api):
    modules = {
        name for name in OURS[api].__all__ if name.endswith(("Norm", "Renorm", "Standardization"))
    }
    assert modules == {json.loads(path.read_text())["layer"] for path in SAVED}


@both_apis
@pytest.mark.parametrize("path", NESTED, ids=lambda path: path.stem)
def test_saved_nested_variables_still_open(api, path):
    saved = json.loads(path.read_text(), object_hook=array)
    first, apply = nested_layer(api, saved["layer"], saved["x"])
    variables = saved[api]["variables"]
    assert_same_types(by_path(first), variables)
    loaded = jax.tree.structure(first).unflatten(variables[name] for name in by_path(first))
    assert_close(by_path(jax.jit(apply)(loaded)), saved[api]["results"], floor=1.0)


@pytest.mark.parametrize("release", ["0.3.0", "0.4.0"])
def test_patched_models_and_states_that_were_pickled_give_their_old_outputs(release):
    path = Path(__file__).with_name("saved") / f"{release}-patched.pickle"
    saved = pickle.loads(path.read_bytes())
    x = saved["x"]
    model, y = saved["nnx"]
    assert_close(model(x), y)
    model, variables, y = saved["linen"]
    assert_close(model.apply(variables, x), y)
    moments, y = saved["moments"]
    assert_close(
        jaxnorm.standardize({"x": x, "level": y["level"], "goal": x}, moments)["x"], y["x"]
    )
    stats, y = saved["stats"]
    assert_close(jaxnorm.batch_norm(x, None, None, stats, training=False)[0], y)
