"""`recalibrate`, in linen and in NNX."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from flax.core import FrozenDict, freeze
from module_support import OURS, Layer, as_variables, assert_same_types, both_apis, column
from support import assert_close, draw

from jaxnorm import linen

KEY = jax.random.key(0)
UNEQUAL = [column(0, 0, 0, 0), column(6, 6)]


def recalibrate_layer(api, name, batches, options=(), **keywords):
    """The statistics of one layer, which start out useless."""
    layer = Layer(api, name, 1, mean_init=np.nan, var_init=1e30, **dict(options))
    module = layer.build()
    if api == "linen":
        return linen.recalibrate(module, layer.init(UNEQUAL[0]), batches, **keywords)["batch_stats"]
    OURS[api].recalibrate(module, batches, **keywords)
    return as_variables(module)["batch_stats"]


def assert_moments(stats, mean, var, dtype="float32"):
    assert_close(
        [stats["mean"][...], stats["var"][...]],
        [np.array(mean), np.array(var)],
        floor=1,
        dtype=dtype,
    )


@both_apis
@pytest.mark.parametrize(
    ("name", "options", "pooled", "mean", "var"),
    [
        ("BatchNorm", {}, True, 2, 8),
        ("BatchNorm", {}, False, 3, 0),
        ("BatchRenorm", {"unbiased": True, "virtual_batch_size": 4}, True, 2, 9.6),
    ],
)
def test_unequal_batches(api, name, options, pooled, mean, var):
    stats = recalibrate_layer(api, name, iter(UNEQUAL), options, pooled=pooled)
    assert_moments(stats, [mean], [var])
    assert stats.get("count", 0) == 0


@both_apis
def test_a_feature_that_sits_out_a_batch(api):
    x, masks = np.array([[9, 9], [11, 11]], "float32"), np.array([[True, False], [True, True]])
    layer = Layer(api, "BatchNorm", 2, use_running_average=True).build()
    batches = [(x, mask) for mask in masks]
    if api == "linen":

        class Model(nn.Module):
            norm: nn.Module

            def __call__(self, x, mask):
                return self.norm(x, mask=mask)

        variables = Model(layer).init(KEY, *batches[0])
        after = linen.recalibrate(Model(layer), variables, batches, pooled=False)
        stats = after["batch_stats"]["norm"]
    else:

        class Model(nnx.Module):
            def __init__(self):
                self.norm = layer

            def __call__(self, x, mask):
                return self.norm(x, mask=mask)

        OURS[api].recalibrate(Model(), batches, pooled=False)
        stats = vars(layer)
    assert_moments(stats, [10, 10], [1, 1])


def test_a_large_mean():
    values = np.asarray(draw(0, (50, 4, 1), mean=1000.0))
    stats = recalibrate_layer("linen", "BatchNorm", values)
    assert_close(stats["mean"][0], values.mean(dtype="float64"))
    # Each batch's mean is rounded to float32, by up to 3e-5 of the spread.
    assert_close(stats["var"][0], values.var(dtype="float64"), 1e-4)


@both_apis
def test_no_batches(api):
    with pytest.raises(ValueError, match="batches is empty"):
        recalibrate_layer(api, "BatchNorm", iter([]))


def test_no_statistics():
    with pytest.raises(ValueError, match="no running statistics"):
        linen.recalibrate(nn.Dense(1), {"params": {}}, UNEQUAL)


def test_progress(capsys):
    recalibrate_layer("linen", "BatchNorm", UNEQUAL[:1] * 2, progress=True)
    assert capsys.readouterr().err.endswith("batch 2/2\n")


class LinenModel(nn.Module):
    record: Callable

    @nn.compact
    def __call__(self, x, mask, *, train):
        self.record(x.shape)
        shared = linen.BatchNorm(not train, name="shared")
        shared(x + 2, mask=mask)
        shared(x + 50, mask=mask, update_stats=False)
        linen.BatchNorm(not train, frozen=True, name="frozen")(x)

        class Block(nn.Module):
            @nn.compact
            def __call__(self, x, _):
                layer = linen.BatchRenorm(not train, rmax=3, dmax=5, name="norm")
                return 3 * layer(x, mask=mask) + 1, None

        lifted = {"variable_axes": {"params": 0, "batch_stats": 0}, "split_rngs": {"params": True}}
        nn.scan(nn.remat(Block), length=2, **lifted)(name="scanned")(x, None)
        nn.vmap(Block, **lifted)(name="mapped")(jnp.stack([x, -x]), None)
        return shared(x, mask=mask)


class NnxModel(nnx.Module):
    def __init__(self, traces):
        library, rngs = OURS["nnx"], nnx.Rngs(0)
        stack = nnx.vmap(
            lambda: library.BatchRenorm(1, rmax=3, dmax=5, rngs=nnx.Rngs(0)), axis_size=2
        )
        self.shared = self.twin = library.BatchNorm(1, rngs=rngs)
        self.frozen = library.BatchNorm(1, frozen=True, rngs=rngs)
        self.scanned, self.mapped = stack(), stack()
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        self.record = lambda shape: traces.append(shape)

    def __call__(self, x, mask, *, shift):
        self.record(x.shape)
        self.shared(x + shift, mask=mask)
        self.dropout(self.frozen(x), deterministic=False)
        block = nnx.remat(lambda layer, x: 3 * layer(x, mask=mask) + 1)
        nnx.scan(block, in_axes=(0, nnx.Carry), out_axes=nnx.Carry)(self.scanned, x)
        nnx.vmap(block)(self.mapped, jnp.stack([x, -x]))
        return self.twin(x, mask=mask)


MASKED = [(column(0, 4, 99), column(1, 1, 0)), (column(np.nan, 4, 8), column(0, 1, 1))]


def assert_whole_model(shared, frozen, scanned, mapped):
    """The valid values are 0, 4, 4 and 8."""
    assert_moments(shared, [5], [9])
    assert_moments(frozen, [0], [1])
    assert_moments(scanned, [[4], [1]], [[8], [9]])
    assert_moments(mapped, [[4], [-4]], [[8], [8]])


def test_linen_model():
    traces = []
    model = LinenModel(lambda shape: traces.append(shape))
    variables = freeze(jax.jit(lambda: model.init(KEY, *MASKED[0], train=False))())
    traces.clear()
    after = linen.recalibrate(model, variables, MASKED, train=False)
    assert isinstance(after, FrozenDict)
    assert_same_types(after, variables)
    stats = after["batch_stats"]
    assert_whole_model(
        stats["shared"], stats["frozen"], stats["scanned"]["norm"], stats["mapped"]["norm"]
    )
    assert traces == [(3, 1)]


def test_nnx_model():
    traces = []
    model = NnxModel(traces)
    model.eval()
    graphdef, draws = nnx.graphdef(model), model.dropout.rngs.count[...]
    OURS["nnx"].recalibrate(model, MASKED, shift=2)
    assert (nnx.graphdef(model), model.dropout.rngs.count[...]) == (graphdef, draws)
    assert_whole_model(*map(vars, [model.shared, model.frozen, model.scanned, model.mapped]))
    assert traces == [(3, 1)]


def test_linen_keeps_metadata_and_dtypes():
    def init(key, shape, dtype):
        return nn.Partitioned(jnp.zeros(shape, "bfloat16"), ("model",))

    model = linen.BatchNorm(True, mean_init=init, var_init=init)
    variables = model.init(KEY, UNEQUAL[0])
    after = linen.recalibrate(model, variables, [UNEQUAL[1]] * 300 + [UNEQUAL[1] * 0] * 300)
    assert_same_types(after, variables)
    assert_moments(nn.unbox(after["batch_stats"]), [3], [9], "bfloat16")


def test_linen_varies_the_keys():
    class Sample(nn.Module):
        def __call__(self, x):
            return x + 2 * jax.random.normal(self.make_rng("dropout"), x.shape)

    model = nn.Sequential([Sample(), linen.BatchNorm(True)])
    x = jnp.ones((1, 1))
    after = linen.recalibrate(model, model.init(KEY, x), [x] * 32, rngs={"dropout": KEY})
    assert after["batch_stats"]["layers_1"]["var"] > 0.5


def test_flaxs_layers_are_reached():
    class Doubling(nn.BatchNorm):
        frozen: bool = True  # not ours

        def __call__(self, x):
            return super().__call__(2 * x)

    class NnxDoubling(nnx.BatchNorm):
        def __call__(self, x):
            return super().__call__(2 * x)

    for layer, factor in ((nn.BatchNorm(True), 1), (nn.jit(Doubling)(True), 2)):
        model = nn.Sequential([layer])
        after = linen.recalibrate(model, model.init(KEY, UNEQUAL[1]), UNEQUAL)
        assert_moments(after["batch_stats"]["layers_0"], [2 * factor], [8 * factor**2])
    for cls, factor in ((nnx.BatchNorm, 1), (NnxDoubling, 2)):
        layer = cls(1, use_running_average=True, rngs=nnx.Rngs(0))
        OURS["nnx"].recalibrate(layer, UNEQUAL)
        assert type(layer) is cls
        assert_moments(vars(layer), [2 * factor], [8 * factor**2])


@both_apis
def test_a_call_that_would_change_nothing_is_refused(api):
    with pytest.raises(ValueError, match="every batch norm is frozen"):
        recalibrate_layer(api, "BatchNorm", UNEQUAL, {"frozen": True})
    with pytest.raises(ValueError, match="always masked or not finite"):
        recalibrate_layer(api, "BatchNorm", [column(np.nan, np.inf)])


def test_a_layer_that_is_not_called_or_is_hand_written():
    class Mine(nn.Module):
        @nn.compact
        def __call__(self, x):
            mean, var = (self.variable("batch_stats", n, jnp.ones, 1) for n in ("mean", "var"))
            return (x - mean.value) / var.value

    class Model(nn.Module):
        @nn.compact
        def __call__(self, x, *, both):
            return nn.BatchNorm(True)(Mine()(x) if both else x)

    variables = Model().init(KEY, UNEQUAL[0], both=True)
    with pytest.raises(ValueError, match="Mine_0 is hand-written"):
        linen.recalibrate(Model(), variables, UNEQUAL, both=True)
    with pytest.warns(UserWarning, match="do not use Mine_0") as caught:
        after = linen.recalibrate(Model(), variables, UNEQUAL, both=False)
    assert caught[0].filename == __file__
    assert_moments(after["batch_stats"]["BatchNorm_0"], [2], [8])


DATA = np.asarray(draw(0, (3, 8, 4), mean=3.0))


def assert_moments_of(stats, values):
    values = np.asarray(values, np.float64).reshape(-1, 4)
    assert_moments(stats, np.nanmean(values, 0), np.nanvar(values, 0))


class NnxNoisy(nnx.Module):
    """Every way to be random in training, and a layer whose training differs otherwise."""

    def __init__(self):
        self.rngs = rngs = nnx.Rngs(0)
        self.dropout, self.running = nnx.Dropout(0.5, rngs=rngs), OURS["nnx"].RunningNorm(4)
        self.attention = nnx.MultiHeadAttention(
            1, 4, dropout_rate=0.5, deterministic=False, decode=False, rngs=rngs
        )

    def __call__(self, x, deterministic=False):
        x = self.dropout(self.dropout(self.running(x)), deterministic=False)
        keep = 1 if deterministic else jax.random.bernoulli(self.rngs.dropout(), 0.5, (len(x), 1))
        return x + keep * self.attention(x)


def test_nnx_measures_no_noise():
    noisy, norm = NnxNoisy(), nnx.BatchNorm(4, rngs=nnx.Rngs(0))
    dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(0))
    model = nnx.Sequential(dropout, noisy, norm)
    graphdef = nnx.graphdef(model)
    OURS["nnx"].recalibrate(model, DATA)
    assert nnx.graphdef(model) == graphdef and not dropout.deterministic
    inputs = DATA + nnx.jit(lambda attention: attention(DATA, deterministic=True))(noisy.attention)
    assert_moments_of(vars(norm), inputs)


def test_linen_measures_no_noise():
    class Depth(nn.Module):
        @nn.compact
        def __call__(self, x, deterministic):
            keep = 1 if deterministic else jax.random.bernoulli(self.make_rng(), 0.5, (len(x), 1))
            return x + keep * x

    class Model(nn.Module):
        @nn.compact
        def __call__(self, x, train):
            x = nn.Dropout(0.5, deterministic=not train)(linen.RunningNorm(not train)(x))
            x = nn.remat(Depth, static_argnums=2)()(x, not train)
            x += nn.MultiHeadAttention(1, dropout_rate=0.5)(x, deterministic=not train)
            return x, nn.BatchNorm(not train, name="norm")(x)

    variables = jax.jit(lambda: Model().init(KEY, DATA[0], False))()
    after = linen.recalibrate(Model(), variables, DATA, train=True, rngs={"params": KEY})
    inputs = jax.jit(jax.vmap(lambda x: Model().apply(variables, x, False)[0]))(DATA)
    assert_moments_of(after["batch_stats"]["norm"], inputs)


@pytest.mark.pairwise(most=1)
@pytest.mark.parametrize("pooled", [True, False])
def test_the_finite_values_of_a_bad_batch_count(pooled, kernels):
    values = DATA + np.array([0, 100, 100], "float32")[:, None, None]
    values[1:, 0, 0] = np.nan
    first, second = (OURS["nnx"].BatchNorm(4, bias_init=5.0, rngs=nnx.Rngs(0)) for _ in range(2))
    batches = np.where(np.isnan(values), np.array([0, np.nan, np.inf])[:, None, None], values)
    OURS["nnx"].recalibrate(nnx.Sequential(first, second), batches.astype("float32"), pooled=pooled)
    if pooled:
        assert_moments_of(vars(first), values)
    else:
        assert_moments(vars(first), np.nanmean(values, 1).mean(0), np.nanvar(values, 1).mean(0))
    assert_close(second.mean[...], np.full(4, 5.0))  # nothing stood in for the bad values


def test_statistics_that_overflow_are_refused():
    layer = OURS["nnx"].BatchNorm(1, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match="overflow float32"):
        OURS["nnx"].recalibrate(layer, [column(1, 3), column(1e30, -1e30)])
    layer.var.set_value(jnp.ones(1, "float16"))
    with pytest.raises(ValueError, match="overflow float16"):
        OURS["nnx"].recalibrate(layer, [column(0, 1000)])
    assert (layer.mean[...], layer.var[...]) == (0, 1)
