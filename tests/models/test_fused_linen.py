import functools
import pickle

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import serialization
from flax.training.train_state import TrainState
from models_support import (
    COPIES,
    KEY,
    SGD,
    STEPS,
    X,
    assert_exports,
    assert_on_kernels,
    assert_trains_alike,
    error,
    layers,
    pickled,
)
from support import assert_close

import jaxnorm
import jaxnorm.linen
from jaxnorm import fuse


class Net(nn.Module):
    rate: float = 0.25

    def setup(self):
        self.dense, self.batch, self.norm = nn.Dense(8), nn.BatchNorm(momentum=0.9), nn.LayerNorm()
        self.dropout = nn.Dropout(self.rate)

    def __call__(self, x, train=False):
        x = nn.relu(self.batch(self.dense(x), not train))
        return self.encode(self.dropout(x, not train))

    def encode(self, x):
        return self.norm(x)

    def generate(self, x):
        x = self.dropout(x, False)
        return self.encode(x) if x.sum() > 0 else x


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        x = nn.relu(nn.BatchNorm(False, momentum=0.9)(nn.Dense(8)(x)))
        self.sow("intermediates", "seen", x)
        return nn.LayerNorm()(nn.Dropout(0.25, deterministic=False)(x)), None


@fuse
class Decorated(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.LayerNorm()(x)


@pytest.fixture(scope="module")
def variables():
    return jax.jit(Net().init)(KEY, X)


def train(model):
    variables = jax.jit(model.init)(KEY, X)
    state = TrainState.create(apply_fn=model.apply, params=variables.pop("params"), tx=SGD)

    @jax.jit
    def step(state, stats):
        def loss(params):
            key = jax.random.fold_in(KEY, state.step)
            y, new = state.apply_fn(
                {"params": params, **stats}, X, True, rngs={"dropout": key}, mutable="batch_stats"
            )
            return error(y), new

        (value, stats), grads = jax.value_and_grad(loss, has_aux=True)(state.params)
        return value, state.apply_gradients(grads=grads), stats

    losses = []
    for _ in range(STEPS):
        value, state, variables = step(state, variables)
        losses.append(value)
    return losses, {"params": state.params, **variables}


def test_it_trains_like_the_original_and_each_loads_the_others_checkpoint(variables):
    models = fuse(Net()), Net()
    runs = [train(model) for model in models]
    assert_trains_alike(*runs)
    loaded = [serialization.from_bytes(variables, serialization.to_bytes(run[1])) for run in runs]
    assert_close(
        *(jax.jit(m.apply)(v, X) for m, v in zip(models, loaded[::-1], strict=True)), floor=1
    )


@pytest.mark.exhaustive
def test_its_norms_are_on_the_kernels(variables, kernels):
    assert_on_kernels(fuse(Net()), variables, X, train=True)
    assert not layers(Net(), variables, X, train=True)


def test_it_is_the_same_kind_of_thing():
    model = fuse(Net(0.5))
    assert isinstance(model, Net) and repr(model) == repr(Net(0.5))
    assert model == fuse(Net(0.5)) == fuse(model) == fuse(Net)(0.5) != Net(0.5)
    assert hash(model) == hash(fuse(functools.partial(Net, 0.5))())
    assert model.clone(rate=0.1) == fuse(Net(0.1)) != model


@pytest.mark.parametrize("method", ["encode", Net.encode, lambda net, x: net.norm(x)])
@pytest.mark.exhaustive
def test_other_methods_are_fused(variables, method):
    assert layers(fuse(Net()).apply, variables, X, method=method) == ["layer_norm"]


@pytest.mark.exhaustive
def test_eager_calls(variables):
    assert_close(fuse(Net()).init(KEY, X), variables)
    assert_close(fuse(Net()).apply(variables, X), Net().apply(variables, X), floor=1)
    for bound in (fuse(Net()).bind(variables), fuse(Net().bind(variables))):
        assert_close([bound(X), bound(X)], [Net().apply(variables, X)] * 2, floor=1)


@pytest.mark.exhaustive
def test_a_method_that_needs_values_runs_with_the_same_random_numbers(variables):
    ours, theirs = (m.bind(variables, rngs={"dropout": KEY}) for m in (fuse(Net()), Net()))
    assert_close(ours.generate(X), theirs.generate(X), floor=1)
    assert_close(ours.generate(X), theirs.generate(X), floor=1)


def with_fused_call(cls, is_inside):
    def __call__(self, x, _=None):
        return cls.__call__.__wrapped__(self, x)

    method = nn.compact(fuse(__call__)) if is_inside else fuse(nn.compact(__call__))
    return type(cls.__name__, (nn.Module,), {"__call__": method})


def twice(block):
    return lambda x: block(block(x)[0])[0]


LIFTED = dict(variable_axes={"params": 0, "batch_stats": 0, "intermediates": 0})
LIFTED["split_rngs"] = {"params": True, "dropout": True}
USES = {
    "instance": lambda f: twice(f(Block())),
    "class": lambda f: twice(f(Block)()),
    "field": lambda f: nn.Sequential([f(Block(parent=None)), lambda y, _: y]),
    "method": lambda f: twice((with_fused_call(Block, False) if f is fuse else Block)()),
    "inside compact": lambda f: twice((with_fused_call(Block, True) if f is fuse else Block)()),
    "function": lambda f: functools.partial(f(lambda block, x: block(x)[0]), Block()),
    "remat": lambda f: twice(nn.remat(f(Block))()),
    "jit": lambda f: twice(nn.jit(f(Block))()),
    "scan": lambda f: lambda x: nn.scan(f(Block), length=2, **LIFTED)()(x, None)[0],
    "around scan": lambda f: lambda x: f(nn.scan(Block, length=2, **LIFTED))()(x, None)[0],
    "vmap": lambda f: lambda x: nn.vmap(f(Block), **LIFTED)()(jnp.stack([x, x]))[0],
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.exhaustive
def test_a_submodule_keeps_its_names_updates_and_random_numbers(use):
    class Parent(nn.Module):
        wrap: object

        @nn.compact
        def __call__(self, x):
            return USES[use](self.wrap)(x) + jax.random.normal(self.make_rng("dropout"), x.shape)

    def run(model):
        def loss(params):
            given = {**variables, "params": params}
            y, new = model.apply(given, X, rngs=KEY, mutable=True, capture_intermediates=True)
            return error(y), new

        variables = model.init(KEY, X)
        return jax.grad(loss, has_aux=True)(variables["params"])

    ours, theirs = (functools.partial(run, Parent(wrap)) for wrap in (fuse, lambda same: same))
    assert_close(jax.jit(ours)(), jax.jit(theirs)(), floor=1)
    assert layers(ours)[:2] == ["batch_norm", "layer_norm"]


@pytest.mark.exhaustive
def test_a_submodule_from_setup_is_fused(variables):
    class Parent(nn.Module):
        def setup(self):
            self.net = fuse(Net())

        def __call__(self, x):
            return self.net(x) + self.net.encode(x)

    given = {name: {"net": collection} for name, collection in variables.items()}
    assert layers(Parent().apply, given, X) == ["layer_norm"] * 2


@pytest.mark.exhaustive
def test_a_submodule_may_call_its_parents_layers():
    class Parent(nn.Module):
        wrap: object

        def setup(self):
            self.shared = nn.LayerNorm()

        @nn.compact
        def __call__(self, x):
            return self.shared(self.wrap(nn.Sequential([lambda x: self.shared(x)]))(x))

    variables = Parent(fuse).init(KEY, X)
    models = Parent(fuse), Parent(lambda same: same)
    assert_close(*(m.apply(variables, X, capture_intermediates=True) for m in models), floor=1)


@pytest.mark.exhaustive
def test_an_error_leaves_a_bound_model_whole(variables):
    def fail(net):
        net(X, True)
        raise KeyError

    bound = Net().bind(variables, rngs={"dropout": KEY}, mutable=True)
    with pytest.raises(KeyError):
        fuse(fail)(bound)
    assert len(jaxnorm.audit(bound, X, True).rows) == 2
    assert_close(bound.variables, variables)
    assert_close(bound(X, True), Net().apply(variables, X, True, rngs=KEY, mutable=True)[0])


@pytest.mark.parametrize("duplicate", [*COPIES, lambda x: pickled(x, cloudpickle.dumps)])
@pytest.mark.exhaustive
def test_a_copy_is_fused(variables, duplicate):
    assert duplicate(fuse(Net(0.5))) == fuse(Net(0.5))
    assert duplicate(Decorated()) == Decorated()
    assert layers(duplicate(fuse(Net()).apply), variables, X) == ["layer_norm"]


@pytest.mark.parametrize("dumps", [pickle.dumps, cloudpickle.dumps])
def test_its_class_pickles(dumps):
    assert pickled([fuse(Net), Decorated], dumps) == [fuse(Net), Decorated]


@pytest.mark.exhaustive
def test_an_apply_that_was_jitted_in_place_is_fused(variables):
    model = Net()
    model.apply = jax.jit(model.apply)
    assert layers(fuse(model).apply, variables, X) == ["layer_norm"]


@pytest.mark.exhaustive
def test_it_exports(variables):
    assert_exports(*(functools.partial(m.apply, variables) for m in (fuse(Net()), Net())))


@pytest.mark.exhaustive
def test_it_goes_with_patch(variables):
    for model in (fuse(jaxnorm.linen.patch(Net())), jaxnorm.linen.patch(fuse(Net()))):
        assert layers(pickle.loads(pickle.dumps(model)), variables, X) == layers(
            jaxnorm.linen.patch(Net()), variables, X
        )


def test_audit_takes_the_model(variables):
    want = jaxnorm.audit(Net().apply, variables, X, True, rngs=KEY, mutable=True)
    assert [row.neighbours for row in want.rows] == [("scale", "bias", "relu"), ("scale", "bias")]
    for model in (Net(), fuse(Net())):
        assert jaxnorm.audit(model, variables, X, True) == want
    with pytest.raises(TypeError, match="Pass its variables first"):
        jaxnorm.audit(Net(), X)


def test_the_warning_names_the_model_and_spares_evaluation():
    dense, batch = fuse(nn.Dense(8)), fuse(nn.BatchNorm(True))
    with pytest.warns(UserWarning, match="fuse: Dense has no norm") as caught:
        jax.eval_shape(lambda: dense.apply(dense.init(KEY, X), X))
    assert [warning.filename for warning in caught] == [__file__]
    for model in (batch, fuse(jaxnorm.linen.BatchNorm(True))):
        assert_close(model.apply(jax.device_get(batch.init(KEY, X)), X), X / np.sqrt(1 + 1e-5))
