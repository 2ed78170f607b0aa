"""`audit` says what `patch` does, and recognizes only what is a norm."""

import pickle
from functools import partial

import jax
import jax.numpy as jnp
import pytest
from flax import linen as nn
from flax import nnx
from hand_written import NEAR_MISSES, NORMS, LinenNorm, NnxNorm, rms
from support import assert_close, draw, with_grads

import jaxnorm
import jaxnorm.linen
import jaxnorm.nnx

X, KEY = draw(0, (2, 8, 8), mean=0.5), jax.random.key(0)
both_apis = pytest.mark.parametrize("api", ["linen", "nnx"])


class Chain:
    """Hand-written layers in a row, in either API."""

    def __init__(self, api, *formulas):
        self.api, self.library = api, getattr(jaxnorm, api)
        if api == "linen":
            self.cls, self.model = LinenNorm, nn.Sequential(list(map(LinenNorm, formulas)))
            self.variables = jax.jit(self.model.init)(KEY, X)
        else:
            self.cls, self.model = NnxNorm, nnx.Sequential(*map(NnxNorm, formulas))
            self.variables = nnx.state(self.model)

    def audit(self, x=X, **options):
        leading = [self.variables] if self.api == "linen" else []
        return self.library.audit(self.model, *leading, x, **options)

    def function(self, adapters=None):
        model = (
            self.model if adapters is None else self.library.patch(self.model, adapters=adapters)
        )
        if self.api == "linen":
            return model.apply
        return lambda state, x: nnx.merge(nnx.graphdef(model), state)(x)

    def assert_unchanged(self, adapters, x=X, tolerance=None):
        dy = draw(1, x.shape, jax.eval_shape(self.function(), self.variables, x).dtype)
        results = (with_grads(self.function(a), dy, self.variables, x) for a in (adapters, None))
        assert_close(*results, tolerance)

    def norms_that_run(self, adapters):
        return [c.layer for c in jaxnorm.explain(self.function(adapters), self.variables, X)]


def statuses(report):
    return {row.path: row.status for row in report.rows}


@both_apis
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", NORMS)
@pytest.mark.pairwise(most=4)
def test_a_hand_written_norm_is_recognized(api, name, dtype):
    chain, x = Chain(api, NORMS[name]), X.astype(dtype)
    report = chain.audit(x)
    (row,) = report.rows
    assert (row.type, row.status, report.ok) == (chain.cls, "recognized", True), report
    assert row.error < (1e-5 if dtype == "float32" else 2e-2)
    assert len(chain.norms_that_run(report.adapters)) == 1
    chain.assert_unchanged(report.adapters, x, None if dtype == "float32" else 3e-2)


@both_apis
def test_near_misses_are_kept(api):
    formulas, reasons = zip(*NEAR_MISSES.values(), strict=True)
    report = Chain(api, *formulas).audit()
    assert report.ok and not report.adapters
    rows = sorted(report.rows, key=lambda row: int(row.path[7:]))
    for row, reason in zip(rows, reasons, strict=True):
        assert row.status == "kept" and reason in row.reason, row


def test_an_unbiased_variance_is_seen_in_a_wide_layer():
    layer = nnx.eval_shape(lambda: NnxNorm(NEAR_MISSES["unbiased"][0], 65536))
    report = jaxnorm.nnx.audit(layer, jax.ShapeDtypeStruct((4, 65536), "float32"))
    assert statuses(report) == {"": "kept"}


@both_apis
def test_each_instance_gets_its_own_epsilon_or_its_own_code(api):
    formulas = [lambda x, w, b: rms(x, 0.5) * w, NORMS["textbook"], NEAR_MISSES["relu"][0]]
    adapters = Chain(api, NORMS["gemma"]).audit().adapters  # made from another model
    chain = Chain(api, *formulas)
    assert chain.norms_that_run(pickle.loads(pickle.dumps(adapters))) == ["rms_norm", "layer_norm"]
    chain.assert_unchanged(adapters)


@both_apis
def test_a_recognized_norm_stays_so_on_each_shard(api):
    chain, mesh = (
        Chain(api, NORMS["textbook"]),
        jax.make_mesh((2,), ("d",), (jax.sharding.AxisType.Auto,)),
    )
    specs = dict(mesh=mesh, in_specs=(jax.P(), jax.P("d")), out_specs=jax.P("d"))
    sharded = jax.shard_map(chain.function(chain.audit().adapters), **specs)
    assert len(jaxnorm.explain(sharded, chain.variables, X)) == 1
    assert_close(*(with_grads(f, X, chain.variables, X) for f in (sharded, chain.function())))


@both_apis
def test_a_model_that_is_patched_already(api):
    chain = Chain(api, NORMS["gemma"])
    chain.model = chain.library.patch(chain.model, adapters=chain.audit().adapters)
    report = chain.audit()
    assert report.ok and [row.status != "kept" for row in report.rows] == [True]


def test_groups_of_two_values_raise_no_false_alarm():
    layer, x = nn.GroupNorm(16), jnp.ones((64, 32))
    report = jaxnorm.linen.audit(layer, layer.init(KEY, x), x)
    assert report.ok and report.rows[0].error < 2e-5


def test_a_near_miss_by_another_name_is_listed_too():
    class Layer(NnxNorm):
        pass

    model = nnx.Sequential(Layer(NEAR_MISSES["outside"][0]), Layer(lambda x, w, b: x * w + b))
    assert statuses(jaxnorm.nnx.audit(model, X)) == {"layers/0": "kept"}


WRONG = {
    "epsilon": (dict(epsilon=1e-5, scale_offset=1), "off"),
    "offset": (dict(), "off"),
    "dtype": (dict(scale_offset=1, dtype="float16"), "dtype float16"),
    "crash": (dict(axis=7), "could not be run"),
    "none": (dict(scale_offset=1), "your adapter"),
}


@both_apis
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("mistake", WRONG)
@pytest.mark.pairwise(most=5)
def test_an_adapter_is_checked(api, mistake, dtype):
    options, reason = WRONG[mistake]

    def adapter(layer, x):
        w = layer.get_variable("params", "w") if api == "linen" else layer.w[...]
        return jaxnorm.rms_norm(x, w, **options)

    chain = Chain(api, NORMS["gemma"])
    report = chain.audit(X.astype(dtype), adapters={chain.cls: adapter})
    (row,) = report.rows
    assert row.status == "adapted" and reason in row.reason
    assert report.ok == (mistake == "none") == ("NOT OK" not in str(report))
    assert report.adapters == {chain.cls: adapter}


def test_an_adapter_with_the_right_values_and_a_wrong_gradient():
    def adapter(layer, x):
        return jaxnorm.rms_norm(x, jax.lax.stop_gradient(layer.w[...]), scale_offset=1)

    assert not Chain("nnx", NORMS["gemma"]).audit(adapters={NnxNorm: adapter}).ok


class Rescale(nn.Module):
    """A norm by another name, whose parameter comes from `setup`."""

    def setup(self):
        self.gain = self.param("gain", nn.initializers.ones, (8,))

    def __call__(self, x):
        return rms(x) * self.gain


class CountingNorm(nn.Module):
    @nn.compact
    def __call__(self, x):
        self.sow("intermediates", "x", x)
        return rms(x)


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return Rescale(name="rescale")(x), None


class Mixed(nn.Module):
    @nn.compact
    def __call__(self, x, *, train):
        x = nn.BatchNorm(not train, name="batch")(x)
        x = nn.LayerNorm(force_float32_reductions=False, name="half")(x)
        x = jaxnorm.linen.RMSNorm(name="ours")(x)
        x = nn.WeightNorm(nn.Dense(8), name="wrapper")(x)
        x = CountingNorm(name="counting")(x)
        x = nnx.bridge.to_linen(NnxNorm, NORMS["gemma"], skip_rng=True, name="bridge")(x)
        scan = nn.scan(
            nn.jit(Block), variable_axes={"params": 0}, split_rngs={"params": True}, length=2
        )
        return scan(name="blocks")(x, None)[0]


def test_every_kind_of_linen_layer():
    model = Mixed()
    variables = jax.eval_shape(partial(model.init, train=False), KEY, X)
    options = dict(train=True, mutable=["batch_stats"])
    report = jaxnorm.linen.audit(model, variables, X, **options)
    assert report.ok and statuses(report) == {
        "batch": "patched",
        "half": "kept",
        "ours": "patched",
        "wrapper": "kept",
        "counting": "kept",
        "bridge": "recognized",
        "blocks/rescale": "recognized",
    }, report
    assert 0 < report.rows[0].error < 1e-5 and "force_float32" in report.rows[1].reason
    patched = jaxnorm.linen.patch(model, adapters=report.adapters)
    assert len(jaxnorm.explain(patched.apply, variables, X, **options)) == 4
    assert jax.eval_shape(partial(patched.init, train=False), KEY, X) == variables


def test_every_kind_of_nnx_layer_and_no_state_changes():
    class Model(nnx.Module):
        def __init__(self, rngs):
            self.batch = nnx.BatchNorm(8, rngs=rngs)
            self.stack = nnx.vmap(lambda _: NnxNorm(NORMS["llama"]))(jnp.arange(3))
            self.wrapper = nnx.SpectralNorm(nnx.Linear(8, 8, rngs=rngs), rngs=rngs)
            self.bridge = nnx.bridge.ToNNX(nn.Sequential([Rescale()]), rngs=rngs).lazy_init(X)
            self.unused = NnxNorm(NORMS["gemma"])

        def encode(self, x):
            scan = nnx.scan(lambda x, layer: layer(x), out_axes=nnx.Carry)
            return self.bridge(scan(self.batch(x), self.stack))

    model = Model(nnx.Rngs(0))
    report = jaxnorm.nnx.audit(model.encode, X)
    assert report.ok and statuses(report) == {
        "batch": "patched",
        "stack": "recognized",
        "wrapper": "kept",
        "bridge/layers_0": "recognized",
        "unused": "kept",
    }, report
    assert not model.batch.mean[...].any() and type(model.stack) is NnxNorm
    assert len(jaxnorm.explain(jaxnorm.nnx.patch(model, adapters=report.adapters).encode, X)) == 3


def test_a_models_interceptor_runs_once_around_a_recognized_norm():
    def shift(method, args, kwargs, context):
        y = method(*args, **kwargs)
        return (
            y + context.module.get_variable("params", "b")
            if context.method_name == "__call__"
            else y
        )

    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            with nn.intercept_methods(shift):
                return LinenNorm(NORMS["gemma"])(x)

    variables = Model().init(KEY, X)
    patched = jaxnorm.linen.patch(
        Model(), adapters=jaxnorm.linen.audit(Model(), variables, X).adapters
    )
    assert len(jaxnorm.explain(patched.apply, variables, X)) == 1
    assert_close(jax.jit(patched.apply)(variables, X), Model().apply(variables, X))


def test_a_model_too_large_for_memory_and_layers_that_share_a_line():
    width = 8192

    def make():
        return nnx.Sequential(
            *(
                f(nnx.Rngs(0))
                for _ in range(3)
                for f in (dense, lambda _: NnxNorm(NORMS["gemma"], width))
            )
        )

    def dense(rngs):
        return nnx.Linear(width, width, rngs=rngs)

    x = jax.ShapeDtypeStruct((4096, 4096, width), "float32")
    header, line, total = str(jaxnorm.nnx.audit(nnx.eval_shape(make), x)).splitlines()
    assert header.split() == ["layer", "type", "status", "error", "reason"]
    assert line.startswith("layers/1 and 2 more  NnxNorm  recognized")
    assert total == "3 recognized; ok."


@pytest.mark.parametrize("library", [jaxnorm.linen, jaxnorm.nnx])
def test_an_object_that_only_holds_a_module(library):
    class Pretrained:
        def __init__(self):
            self._module = nn.LayerNorm()

    with pytest.raises(
        TypeError, match=r"Write: model._module = jaxnorm.linen.patch\(model._module"
    ):
        library.patch(Pretrained())
    with pytest.raises(TypeError, match=r"Write: jaxnorm.linen.audit\(model._module, "):
        library.audit(Pretrained(), {})
