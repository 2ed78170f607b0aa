import functools

import jax
import jax.numpy as jnp
import pytest
from flax import errors, nnx
from models_support import (
    COPIES,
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
import jaxnorm.nnx
from jaxnorm import fuse


class Net(nnx.Module):
    def __init__(self, seed=0):
        rngs = nnx.Rngs(seed)
        self.dense, self.norm = nnx.Linear(8, 8, rngs=rngs), nnx.LayerNorm(8, rngs=rngs)
        self.batch = nnx.BatchNorm(8, momentum=0.9, rngs=rngs)
        self.dropout = nnx.Dropout(0.25, rngs=rngs)

    def __call__(self, x):
        return self.encode(self.dropout(nnx.relu(self.batch(self.dense(x)))))

    def encode(self, x):
        return self.norm(x)

    def learn(self, optimizer, x):
        value, grads = nnx.value_and_grad(lambda net: error(net(x)))(self)
        optimizer.update(self, grads)
        return value


class Busy(Net):
    def __init__(self):
        super().__init__()
        self.calls, self.history = 0, nnx.List()

    def __call__(self, x, fails=False):
        y = super().__call__(x)
        self.calls += 1
        self.sow(nnx.Intermediate, "seen", y.sum())
        self.history.append(nnx.Cache(y))
        self.batch.mean.set_metadata(calls=self.calls)
        if fails:
            raise KeyError
        return y

    def generate(self, x):
        y = self(x)
        return y if y[0, 0] > 0 else -y

    def policy(self, shift):
        return lambda x: self.encode(x) + 2 * shift


def state(model):
    return nnx.to_pure_dict(nnx.state(model, nnx.Not(nnx.RngKey)))


def train(model):
    optimizer = nnx.Optimizer(model, SGD, wrt=nnx.Param)
    step = nnx.jit(lambda model, optimizer: model.learn(optimizer, X))
    return [step(model, optimizer) for _ in range(STEPS)], state(model)


@pytest.mark.exhaustive
def test_it_trains_like_the_original_and_each_loads_the_others_checkpoint():
    ours, theirs = train(fuse(Net())), train(Net())
    assert_trains_alike(ours, theirs)
    models = Net(1), fuse(Net(2))
    for model, (_, checkpoint) in zip(models, (ours, theirs), strict=True):
        nnx.update(model, checkpoint)
        model.eval()
    assert_close(*(model(X) for model in models), floor=1)


@pytest.mark.exhaustive
def test_its_norms_are_on_the_kernels(kernels):
    model = fuse(Net())
    assert_on_kernels(model, X)
    assert_on_kernels(nnx.merge(*nnx.split(model)), X)
    assert_on_kernels(Net.learn, model, nnx.Optimizer(model, SGD, wrt=nnx.Param), X)
    assert layers(model.encode, X) == ["layer_norm"] and not layers(Net(), X)


def test_it_shares_modes_and_weights_with_the_original():
    original = nnx.BatchNorm(8, momentum=0.9, rngs=nnx.Rngs(0))
    model = fuse(original)
    assert isinstance(model, nnx.BatchNorm) and type(fuse(model)) is type(model)
    model.eval()
    original.bias[...] += 1
    assert original.use_running_average
    assert_close(model(X), original(X))


def call(model, x):
    return model(x)


@pytest.mark.parametrize(
    "run",
    [
        lambda model: fuse(model)(X),
        lambda model: fuse(model.__call__)(X),
        lambda model: fuse(call)(model, X),
        lambda model: fuse(functools.partial(call, model))(X),
        lambda model: fuse(lambda held: held["a"](X))({"a": model, "b": model}),
    ],
)
@pytest.mark.pairwise(most=2)
def test_every_update_is_kept(run):
    ours, theirs = Busy(), Busy()
    for _ in range(2):
        assert_close(run(ours), theirs(X), floor=1)
    assert ours.calls == ours.batch.mean.calls == 2
    assert_close(state(ours), state(theirs), floor=1)
    assert_close(ours(X), theirs(X), floor=1)  # what the calls added can still be changed


@pytest.mark.exhaustive
def test_every_update_is_kept_under_jit():
    ours, theirs = Busy(), Busy()
    assert_close(nnx.jit(call)(fuse(ours), X), nnx.jit(call)(theirs, X), floor=1)
    assert ours.calls == 1
    assert_close(state(ours), state(theirs), floor=1)


@pytest.mark.exhaustive
def test_an_optimizer_among_the_arguments_is_updated():
    def run(model):
        optimizer = nnx.Optimizer(model, SGD, wrt=nnx.Param)
        return model.learn(optimizer, X), state(model), state(optimizer)

    assert_close(run(fuse(Net())), run(Net()), floor=1)


def test_audit_and_an_error_change_nothing():
    model = fuse(Busy())
    assert [row.layer for row in jaxnorm.audit(model, X).rows] == ["batch_norm", "layer_norm"]
    with pytest.raises(KeyError):
        model(X, fails=True)
    with pytest.raises(errors.TraceContextError):  # as for the original
        jax.jit(model)(X)
    assert model.calls == 0
    assert_close(state(model), state(Busy()))


def test_jit_may_close_over_a_model_that_does_not_change():
    model, original = fuse(Net()), Net()
    model.eval(), original.eval()
    assert_close(jax.jit(model)(X), original(X), floor=1)
    assert_close(state(model), state(original))
    assert_exports(model, original)


@pytest.mark.exhaustive
def test_methods_that_cannot_be_traced_run_once():
    ours, theirs = fuse(Busy()), Busy()
    assert_close(ours.generate(X), theirs.generate(X), floor=1)
    assert_close(ours.policy(X)(X), theirs.policy(X)(X), floor=1)
    assert_close(state(ours), state(theirs), floor=1)


@pytest.mark.exhaustive
def test_a_call_that_cannot_be_traced_warns():
    model = nnx.Sequential(lambda x: x * float(x[0, 0]))
    with pytest.warns(UserWarning, match="Sequential needs the values"):
        assert_close(fuse(model)(X), model(X))


@pytest.mark.exhaustive
def test_stacked_layers_train_under_scan():
    def run(cls):
        stack = nnx.vmap(lambda seed: cls(seed))(jax.random.split(jax.random.key(0)))
        forward = nnx.scan(nnx.remat(call), in_axes=(0, nnx.Carry), out_axes=nnx.Carry)
        return nnx.jit(nnx.grad(lambda stack: error(forward(stack, X))))(stack), state(stack)

    assert_close(run(fuse(Net)), run(Net), floor=1)


@pytest.mark.parametrize(
    "duplicate", [*COPIES, nnx.clone, lambda m: nnx.merge(*pickled(nnx.split(m)))]
)
@pytest.mark.exhaustive
def test_a_copy_is_fused(duplicate):
    model = nnx.LayerNorm(8, rngs=nnx.Rngs(0), scale_init=ones, bias_init=ones)
    twin = duplicate(fuse(model))
    assert type(twin) is fuse(nnx.LayerNorm) and vars(twin) is not vars(model)
    assert_close(twin(X), model(X), floor=1)


def ones(key, shape, dtype):
    return jnp.ones(shape, dtype)


@pytest.mark.exhaustive
def test_it_can_be_tabulated():
    assert nnx.tabulate(fuse(Net()), X) == nnx.tabulate(Net(), X)


@pytest.mark.exhaustive
def test_jax_finds_no_leaked_tracer():
    with jax.checking_leaks():
        assert jax.eval_shape(call, fuse(Net()), X).shape == X.shape


def test_a_model_of_shapes_can_be_audited():
    assert len(jaxnorm.audit(nnx.eval_shape(Net), X).rows) == 2


def test_nnx_has_the_same_functions():
    assert (jaxnorm.nnx.fuse, jaxnorm.nnx.audit) == (fuse, jaxnorm.audit)
