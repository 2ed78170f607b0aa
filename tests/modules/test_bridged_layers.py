"""`param_labels` and `recalibrate` on layers behind `nnx.bridge`, in both directions."""

import jax
import pytest
from flax import linen as nn
from flax import nnx
from flax.traverse_util import flatten_dict
from module_support import DROP_INS, OURS
from support import assert_close, draw

LINEN, NNX = OURS["linen"], OURS["nnx"]
KEY = jax.random.key(0)
X = draw(0, (3, 2, 4), mean=2, spread=3)
BATCHES = [X[:2], X[2:]]
MOMENTS = {"mean": X.mean((0, 1)), "var": X.var((0, 1))}
LABELS = {"scale": "norm_scale", "bias": "norm_bias"}


def to_nnx(module):
    return nnx.bridge.ToNNX(module, rngs=nnx.Rngs(0)).lazy_init(X)


def options(name):
    extra = {"BatchNorm": {"use_running_average": True}, "GroupNorm": {"num_groups": 2}}
    return {"use_bias": True} | extra.get(name, {})


class Impostor(nn.Module):
    @nn.compact
    def __call__(self, x):
        return x * self.param("scale", nn.initializers.ones, (4,))


def linen_block():
    return nn.Sequential((LINEN.BatchNorm(True), Impostor()))


def nnx_block(rngs):
    return nnx.Sequential(NNX.BatchNorm(4, use_running_average=True, rngs=rngs))


def round_trip(rngs):
    return nnx.Sequential(to_nnx(linen_block()))


def linen_labels(model):
    return LINEN.param_labels(model, jax.eval_shape(model.init, KEY, X), X)


@pytest.mark.parametrize("name", DROP_INS)
def test_labels_of_a_bridged_norm(name):
    assert linen_labels(nnx.bridge.to_linen(getattr(NNX, name), 4, **options(name))) == LABELS
    model = nnx.eval_shape(lambda: to_nnx(getattr(LINEN, name)(**options(name))))
    assert dict(NNX.param_labels(model)) == LABELS


def test_labels_deep_in_a_linen_model_need_a_call():
    model = nnx.Sequential(to_nnx(linen_block()))
    assert nnx.to_pure_dict(NNX.param_labels(model, X))["layers"][0] == {
        "layers_0": LABELS,
        "layers_1": {"scale": "other"},
    }
    with pytest.raises(ValueError, match="layers/0/layers_0, layers/0/layers_1 may be norms"):
        NNX.param_labels(model)


@pytest.mark.parametrize(("build", "inner"), [(nnx_block, ()), (round_trip, ("layers_0",))])
def test_linen_around_nnx(build, inner):
    model = nn.Sequential((nn.jit(nnx.bridge.ToLinen)(build),))
    path = ("layers_0", "layers", 0, *inner)
    labels = {k: v for k, v in flatten_dict(linen_labels(model)).items() if v != "other"}
    assert labels == {(*path, name): label for name, label in LABELS.items()}
    stats = LINEN.recalibrate(model, jax.jit(model.init)(KEY, X), BATCHES)["batch_stats"]
    assert_close(flatten_dict(stats), {(*path, name): v for name, v in MOMENTS.items()})


def test_recalibrate_nnx_around_linen():
    norms = [LINEN.BatchNorm(True), linen_block(), nnx.bridge.to_linen(nnx_block)]

    class Parallel(nnx.Module):
        def __init__(self):
            self.branches = nnx.List(map(to_nnx, norms))

        def __call__(self, x):
            return [branch(x) for branch in self.branches]

    model = Parallel()
    NNX.recalibrate(model, BATCHES)
    stats = nnx.to_pure_dict(nnx.state(model, nnx.BatchStat))["branches"]
    assert_close(stats, {0: MOMENTS, 1: {"layers_0": MOMENTS}, 2: {"layers": {0: MOMENTS}}})
    assert type(model.branches[0]) is nnx.bridge.ToNNX
