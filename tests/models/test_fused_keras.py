import os

import jax
import numpy as np
import pytest
from models_support import (
    COPIES,
    STEPS,
    X,
    assert_exports,
    assert_on_kernels,
    assert_trains_alike,
    layers,
)
from support import assert_close

import jaxnorm
from jaxnorm import fuse

os.environ["KERAS_BACKEND"] = "jax"
import keras
from keras import layers as kl

X, Y = np.asarray(X), np.sin(X)


def parts():
    keras.utils.set_random_seed(0)
    dense = kl.Dense(8, kernel_regularizer="l2", activity_regularizer="l1")
    norms = [
        kl.BatchNormalization(momentum=0.9),
        kl.ReLU(),
        kl.Dropout(0.25),
        kl.LayerNormalization(),
    ]
    return [dense, *norms]


def sequential():
    return keras.Sequential([keras.Input((8,)), *parts()])


def functional():
    x = keras.Input((8,))
    return keras.Model(x, keras.Sequential(parts())(x))


@keras.saving.register_keras_serializable("tests")
class Subclassed(keras.Model):
    """It makes its variables in its first call, and has a counter and a loss of its own."""

    def __init__(self, **options):
        super().__init__(**options)
        self.parts, self.calls = parts(), self.add_weight((), "zeros", trainable=False)

    def call(self, x, training=False):
        for part in self.parts[:-1]:
            x = part(x)
        self.add_loss(0.1 * keras.ops.mean(x))
        self.calls.assign_add(1)
        return self.encode(x)

    def encode(self, x):
        return self.parts[-1](x)


class OwnStep(keras.Model):
    """It trains an inner model, and is never called itself."""

    def __init__(self):
        super().__init__()
        self.inner = sequential()
        self.built = True

    def train_step(self, state, data):
        def loss(weights):
            y, others = self.inner.stateless_call(weights, state[1], data[0], training=True)
            return ((y - data[1]) ** 2).mean(), others

        (value, others), grads = jax.value_and_grad(loss, has_aux=True)(state[0])
        weights, moments = self.optimizer.stateless_apply(state[2], grads, state[0])
        return {"error": value}, (weights, others, moments, state[3])


def compiled(model):
    model.compile(keras.optimizers.SGD(0.05), None if isinstance(model, OwnStep) else "mse")
    return model


def train(model):
    history = model.fit(X, Y, 16, epochs=STEPS, shuffle=False, verbose=0).history
    return np.float32(history.get("error") or history["loss"]), model.get_weights()


@pytest.mark.parametrize("build", [sequential, functional, Subclassed, OwnStep])
@pytest.mark.slow
def test_it_trains_like_the_original(build, patches):
    ours = train(compiled(fuse(build())))
    assert len(patches) >= 2
    assert_trains_alike(ours, train(compiled(build())))


@pytest.mark.slow
def test_fit_evaluate_and_predict_are_fused_after_they_have_run(patches):
    def run(wrap):
        model = compiled(sequential())
        uses = [
            lambda: train(model),
            lambda: np.float32(model.evaluate(X, Y, verbose=0)),
            lambda: model.predict(X, verbose=0),
        ]
        for use in uses:
            use()
        old.append((model.train_function, model.test_function))  # as a traceback may keep them
        model = wrap(model)
        return [(use(), len(patches)) for use in uses]

    old = []
    ours, theirs = run(fuse), run(lambda model: model)
    assert 0 < ours[0][1] < ours[1][1] < ours[2][1]
    assert_close([result for result, _ in ours], [result for result, _ in theirs], floor=1)


def test_explain_and_audit_leave_it_whole(kernels):
    model, weights = sequential(), sequential().get_weights()
    assert len(jaxnorm.audit(model, X, training=True).rows) == 2
    assert len(jaxnorm.audit(lambda x: model(x, training=True), X).rows) == 2
    assert_on_kernels(fuse(fuse(model)), X, training=True)
    assert_close(model.get_weights(), weights)


def test_an_eager_call_keeps_its_updates_and_losses():
    def run(model):
        y = model(X, training=True)
        return y, model.losses, model.layers[0].losses, [v.value for v in model.variables]

    assert_close(run(fuse(sequential())), run(sequential()), floor=1)


@pytest.mark.exhaustive
def test_a_call_that_the_user_replaced_is_the_one_that_is_fused():
    model = sequential()
    model.call = lambda x, **_: 2 * model.layers[-1](x)
    want = model(X)
    assert layers(fuse(model), X) == ["layer_norm"]
    assert_close(model(X), want, floor=1)


def test_an_error_leaves_it_whole():
    model, weights = fuse(sequential()), sequential().get_weights()
    model.layers[-1].call = lambda x: {}["missing"]
    with pytest.raises(KeyError):
        model(X, training=True)
    assert_close(model.get_weights(), weights)


@pytest.mark.slow
def test_masks_pass_into_and_out_of_it():
    def run(wrap):
        keras.utils.set_random_seed(0)
        x = keras.Input((4, 8))
        inner = keras.Model(x, kl.LayerNormalization()(kl.MultiHeadAttention(1, 8)(x, x)))
        inner.supports_masking = True
        ids = keras.Input((4,), dtype="int32")
        model = keras.Model(ids, wrap(inner)(kl.Embedding(5, 8, mask_zero=True)(ids)))
        ids, y = np.array([[1, 0, 2, 0], [3, 4, 0, 0]], "int32"), Y[:8].reshape(2, 4, 8)
        return model(ids), np.float32(compiled(wrap(model)).evaluate(ids, y, verbose=0))

    assert_close(run(fuse), run(lambda model: model), floor=1)


@pytest.mark.parametrize("build", [sequential, functional, Subclassed])
@pytest.mark.exhaustive
def test_it_is_saved_as_the_original_is(build, tmp_path):
    model = fuse(build())
    want = model(X)
    model.save(tmp_path / "fused.keras")
    loaded = keras.saving.load_model(tmp_path / "fused.keras")
    assert not layers(loaded, X)
    assert_close(loaded(X), want, floor=1)
    loaded.save_weights(tmp_path / "plain.weights.h5")
    model.set_weights([0 * weight for weight in model.get_weights()])
    model.load_weights(tmp_path / "plain.weights.h5")
    assert_close(model(X), want)
    assert type(keras.models.clone_model(model)) is type(model)


@pytest.mark.parametrize("duplicate", COPIES)
@pytest.mark.exhaustive
def test_a_copy_is_fused(duplicate):
    model = fuse(sequential())
    twin = duplicate(model)
    assert layers(twin, X) == ["layer_norm"] and twin.weights[0] is not model.weights[0]
    assert_close(twin.get_weights(), model.get_weights())


@pytest.mark.slow
def test_a_method_of_its_own_may_call_fit_and_predict():
    class Estimator(Subclassed):
        def learn(self, x, y):
            self.fit(x, y, 16, epochs=2, shuffle=False, verbose=0)
            return self.predict(x, verbose=0)

    def run(model):
        return model(X), compiled(model).learn(X, Y), model.get_weights()

    assert_close(run(fuse(Estimator())), run(Estimator()), floor=1)


@pytest.mark.exhaustive
def test_it_exports():
    assert_exports(fuse(sequential()), sequential())


def test_what_cannot_be_served_is_explained():
    with pytest.raises(ValueError, match="not built yet"):
        jaxnorm.audit(Subclassed(), X)
    with pytest.raises(TypeError, match="fuse an instance"):
        fuse(Subclassed)
