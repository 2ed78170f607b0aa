"""What the functions accept, and what they say about the rest."""

from functools import partial

import jax
import numpy as np
import pytest
import reference
from plain import standardize
from support import assert_close, draw, with_grads

import jaxnorm

X = np.ones((8, 6, 5, 4), "float32")
STATS = jaxnorm.RunningStats(np.zeros(4, "float32"), np.ones(4, "float32"), np.int32(0))
BATCH = dict(scale=None, bias=None, stats=STATS, training=True)
DEFAULTS = {
    "batch_norm": BATCH,
    "batch_renorm": dict(BATCH, rmax=2, dmax=1),
    "layer_norm": {},
    "rms_norm": {},
    "add_layer_norm": dict(residual=X),
    "add_rms_norm": dict(residual=X),
    "group_norm": dict(num_groups=2),
    "instance_norm": {},
    "local_response_norm": {},
}
ALL = list(DEFAULTS)
AFFINE, BATCHED, ADDING = ALL[:-1], ALL[:2], ALL[4:6]

ERRORS = [
    (ALL, dict(x=X.astype("int32")), TypeError, "x has dtype int32"),
    (ALL, dict(x=X.astype("complex64")), TypeError, "x has dtype complex64"),
    (ALL, dict(x=None), TypeError, "x is a NoneType"),
    (ALL, dict(axis=4), ValueError, "axis=4 is out of range"),
    (ALL, dict(axis=(3, -1)), ValueError, "repeated axis"),
    (ALL, dict(axis=1.0), TypeError, "axis is 1.0"),
    (AFFINE, dict(scale=np.ones(6)), ValueError, r"scale has shape \(6,\).*\(4,\).*pass axis=1"),
    (AFFINE, dict(scale=np.ones(1)), ValueError, r"scale has shape \(1,\).*nothing is broadcast"),
    (AFFINE, dict(scale=2.0), ValueError, r"scale has shape \(\)"),
    (AFFINE, dict(bias=np.ones((1, 4))), ValueError, r"bias has shape \(1, 4\)"),
    (AFFINE, dict(epsilon=-1e-5), ValueError, "epsilon is -1e-05"),
    (AFFINE, dict(epsilon=np.nan), ValueError, "epsilon is nan"),
    (AFFINE, dict(mask=np.ones((8, 6))), ValueError, r"mask has shape \(8, 6\)"),
    (AFFINE, dict(mask=np.ones((1, *X.shape))), ValueError, "does not broadcast"),
    (AFFINE, dict(dtype="int8"), TypeError, "dtype is int8"),
    (AFFINE, dict(axis_name="devices"), ValueError, "'devices' is not a mapped axis"),
    (BATCHED, dict(stats=STATS._replace(mean=np.ones(1))), ValueError, "stats.mean has shape"),
    (BATCHED, dict(stats=STATS._replace(var=np.ones(5))), ValueError, "stats.var has shape"),
    (BATCHED, dict(stats=STATS._replace(var=np.ones(4, int))), TypeError, "stats.var has dtype"),
    (BATCHED, dict(stats=STATS._replace(count=np.ones(3))), ValueError, "stats.count"),
    (BATCHED, dict(stats=tuple(STATS)), TypeError, "must be a RunningStats"),
    (BATCHED, dict(momentum=1.5), ValueError, "momentum is 1.5, but must be between 0 and 1"),
    (BATCHED, dict(momentum=np.float32(-1)), ValueError, "momentum is -1"),
    (BATCHED, dict(momentum=np.ones(3)), ValueError, r"momentum has shape \(3,\).*\(4,\)"),
    (BATCHED, dict(momentum=np.arange(4.0)), ValueError, "momentum is 3.0, but must be between"),
    (BATCHED, dict(momentum="0.9"), TypeError, "must be a real scalar"),
    (BATCHED, dict(training=None), TypeError, "training is None, but must be True or False"),
    (BATCHED, dict(training="False"), TypeError, "training is 'False'"),
    (BATCHED, dict(unbiased="no"), TypeError, "unbiased is 'no'"),
    (ALL[2:], dict(axis=()), ValueError, "axis( is empty|=\\(\\) names 0 axes)"),
    (ALL[2:6], dict(reduction_axes=()), ValueError, "reduction_axes is empty"),
    (AFFINE, dict(dtype="half-ish"), TypeError, "dtype is 'half-ish'"),
    (AFFINE, dict(mask=np.array([0, 0, 0, -np.inf])), ValueError, "additive mask.*mask == 0"),
    (AFFINE, dict(mask=[0, 0, -10000, 0]), ValueError, "mask has negative"),
    (AFFINE, dict(mask=np.full(4, 0.5)), ValueError, "Weights are not supported"),
    (AFFINE, dict(skip=X[0]), ValueError, "skip has shape"),
    (AFFINE, dict(skip=X.astype("int32")), TypeError, "skip has dtype int32"),
    (AFFINE[2:], dict(scale=np.ones((8, 4))), ValueError, r"\(8, 4\).*\(1, 1, 1, 4\) with any 1"),
    (AFFINE[2:], dict(scale=np.ones((8, 1, 1, 1))), ValueError, r"scale has shape \(8, 1, 1, 1\)"),
    (AFFINE[2:], dict(bias=np.ones((2, 1, 1, 4))), ValueError, r"bias has shape \(2, 1, 1, 4\)"),
    (BATCHED, dict(scale=np.ones((8, 1, 1, 4))), ValueError, r"scale has shape \(8, 1, 1, 4\)"),
    (AFFINE[2:], dict(scale_offset="1"), TypeError, "scale_offset is '1'"),
    (ALL[2:6], dict(cast_before_scale="yes"), TypeError, "cast_before_scale is 'yes'"),
    (["group_norm"], dict(scale=np.ones(2)), ValueError, "one value for each of 2 groups"),
    (BATCHED, dict(virtual_batch_size=0), ValueError, "virtual_batch_size is 0"),
    (AFFINE, dict(activation="gelu"), ValueError, "activation is 'gelu'"),
    (["batch_renorm"], dict(rmax=0.5), ValueError, "rmax is 0.5, but must be at least 1"),
    (["batch_renorm"], dict(dmax=-1), ValueError, "dmax is -1, but must be at least 0"),
    (ADDING, dict(residual=X[0]), ValueError, "residual has shape"),
    (["group_norm"], dict(num_groups=3), ValueError, "num_groups=3 does not divide the 4"),
    (["group_norm"], dict(num_groups=0), ValueError, "num_groups is 0"),
    (["group_norm"], dict(reduction_axes=(1, 2)), ValueError, "must include the channel axis"),
    (["instance_norm"], dict(x=X[0, 0]), ValueError, "nothing to reduce"),
    (["instance_norm"], dict(axis=0), ValueError, "which is the batch"),
    (["local_response_norm"], dict(size=0), ValueError, "window size is 0"),
    (["local_response_norm"], dict(size=(1, -1)), ValueError, "side of the window"),
    (["local_response_norm"], dict(size=(1, 1, 1)), ValueError, "pair"),
    (["local_response_norm"], dict(k=-1), ValueError, "k is -1"),
]


@pytest.mark.parametrize(("names", "bad", "error", "message"), ERRORS, ids=[e[3] for e in ERRORS])
def test_bad_arguments_raise_while_tracing(names, bad, error, message):
    for name in names:
        call = partial(getattr(jaxnorm, name), **{"x": X, **DEFAULTS[name], **bad})
        with pytest.raises(error, match=f"^{name}: .*{message}"):
            jax.eval_shape(call)


@pytest.mark.parametrize("name", ["training", "axis", "unbiased", "virtual_batch_size"])
def test_static_arguments_say_so(name):
    with pytest.raises(TypeError, match=f"{name} is traced.*static_argnames"):
        jax.jit(lambda value: jaxnorm.batch_norm(X, **{**BATCH, name: value}))(1)


def test_index_groups_must_cover_the_axis():
    layer = partial(jaxnorm.layer_norm, axis_name="i", axis_index_groups=[[0, 1]])
    with pytest.raises(ValueError, match="each of the 8 shards"):
        jax.vmap(layer, axis_name="i")(X)
    with pytest.raises(TypeError, match=r"axis_index_groups is \[0, 1\].*list of lists"):
        jax.vmap(partial(layer, axis_index_groups=[0, 1]), axis_name="i")(X[:2])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [((-1,), "shape is -1"), (((2, 1.5),), "shape is 1.5"), ((2, "int32"), "dtype is int32")],
)
def test_init_stats_names_a_bad_argument(arguments, message):
    with pytest.raises((TypeError, ValueError), match=f"init_stats: {message}"):
        jaxnorm.init_stats(*arguments)


def test_a_traced_epsilon_has_a_gradient(backend):
    x = draw(0, (3, 4))

    def ours(epsilon):
        trained = jaxnorm.batch_renorm(x, **BATCH, rmax=1, dmax=0, epsilon=epsilon)[0]
        evaluated = jaxnorm.batch_norm(x, **{**BATCH, "training": False}, epsilon=epsilon)[0]
        return jaxnorm.group_norm(x, num_groups=1, epsilon=epsilon), trained, evaluated

    def plain(epsilon):
        return standardize(x, 1, epsilon), standardize(x, 0, epsilon), x / (1 + epsilon) ** 0.5

    assert_close(*(jax.jit(partial(jax.jvp, f))([0.3], [1.0]) for f in (ours, plain)))


def test_a_momentum_for_each_feature():
    momentum = np.array([0, 0.25, 0.5, 1], "float32")
    step = partial(jaxnorm.batch_norm, 4 * X, **BATCH)
    for function in (step, jax.jit(step)):
        assert_close(function(momentum=momentum)[1], (4 - 4 * momentum, momentum, 1))


def test_schedules_do_not_recompile():
    @jax.jit
    def step(stats, momentum):
        rmax, dmax = jaxnorm.renorm_schedule(stats.count, warmup_steps=1)
        options = dict(training=True, momentum=momentum, rmax=rmax, dmax=dmax)
        return jaxnorm.batch_renorm(X, None, None, stats, **options)[1]

    stats = step(jaxnorm.init_stats(4), 0.5)
    with jax.no_tracing():
        stats = step(stats, 0.25)
    assert_close(stats, (np.full(4, 0.875), np.full(4, 0.125), 2))


def test_renorm_schedule():
    steps = np.array([0, 5_000, 15_000, 25_000, 40_000, 10**6])
    expected = np.array([1, 1, 1 + 4 / 7, 1 + 8 / 7, 3, 3]), np.array([0, 0, 2.5, 5, 5, 5])
    assert_close(jaxnorm.renorm_schedule(steps), expected)
    sudden = jaxnorm.renorm_schedule(np.array([2, 3]), warmup_steps=3, rmax_step=3, dmax_step=3)
    assert_close(sudden, (np.array([1, 3]), np.array([0, 5])))
    with pytest.raises(ValueError, match="rmax_step is 10, but must be at least 5000"):
        jaxnorm.renorm_schedule(0, rmax_step=10)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize("kept", ["bfloat16", "float32", "float64"])
def test_the_state_keeps_its_dtype(dtype, kept, x64):
    stats = jaxnorm.init_stats((4,), kept)
    with jax.numpy_dtype_promotion("strict"):
        for training in (True, False):
            layer = partial(jaxnorm.batch_renorm, training=training, rmax=2, dmax=1, unbiased=True)
            y, new = jax.eval_shape(layer, X.astype(dtype), None, None, stats)
            assert [a.dtype.name for a in (y, *new)] == [dtype, kept, kept, "int32"]


# Each letter is an axis: the parameters span it (f), it is reduced (r), both (w) or neither (o).
KERNEL_LAYOUTS = ["w", "oww", "fow", "ofw", "wo", "fowo", "r", "rf", "rrfr", "orfwr", "forw", "ofr"]
OTHER_LAYOUTS = ["ro", "rfrf", "wow", "wrw", "orof", "wf"]


@pytest.mark.parametrize("layout", KERNEL_LAYOUTS + OTHER_LAYOUTS)
def test_any_axes(layout, kernels):
    shape = tuple(map(int, np.random.default_rng(len(layout)).integers(2, 10, len(layout))))
    features, reduced = ([i for i, c in enumerate(layout) if c in kinds] for kinds in ("fw", "rw"))
    x, dy = draw(0, shape), draw(1, shape)
    scale, bias = (draw(seed, [shape[axis] for axis in features]) for seed in (2, 3))
    layer = partial(jaxnorm.layer_norm, axis=features, reduction_axes=reduced, epsilon=0.1)
    if layout in OTHER_LAYOUTS:
        with pytest.raises(ValueError, match="this order of reduced, feature and other axes"):
            layer(x, scale, bias)
    with jaxnorm.use_backend("cpu", fallback=layout in OTHER_LAYOUTS):
        actual = with_grads(layer, dy, x, scale, bias)
    expected = reference.normalize(x, scale, bias, dy, reduced, features, 0.1)
    assert_close(actual, expected, floor=1)


def test_a_wider_residual_keeps_its_precision(backend):
    x, residual = draw(0, (3, 40), "bfloat16"), draw(1, (3, 40))
    y, total = jaxnorm.add_rms_norm(x, residual)
    exact = reference.wide(x) + reference.wide(residual)
    expected = exact / np.sqrt(np.mean(exact**2, -1, keepdims=True)), exact
    assert_close((y, total), expected, dtype=["bfloat16", "float32"])


def test_a_weakly_typed_stream_keeps_its_precision():
    y, total = jaxnorm.add_layer_norm(jax.numpy.full(2, 1000.5), np.array([0, 1], "bfloat16"))
    assert_close((y, total), (np.array([-1, 1]), np.array([1000.5, 1001.5])), 1e-5)
