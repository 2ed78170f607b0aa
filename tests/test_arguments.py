"""What the functions accept, and what they say about the rest."""

from functools import partial

import jax
import numpy as np
import pytest
import reference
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
BIASED = [name for name in AFFINE if "rms" not in name]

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
    (BIASED, dict(bias=np.ones((1, 4))), ValueError, r"bias has shape \(1, 4\)"),
    (AFFINE, dict(epsilon=-1e-5), ValueError, "epsilon is -1e-05"),
    (AFFINE, dict(epsilon=np.nan), ValueError, "epsilon is nan"),
    (AFFINE, dict(mask=np.ones((8, 6))), ValueError, r"mask has shape \(8, 6\)"),
    (AFFINE, dict(mask=np.ones((1, *X.shape))), ValueError, "does not broadcast"),
    (AFFINE, dict(dtype="int8"), TypeError, "dtype is int8"),
    (AFFINE, dict(axis_name="devices"), ValueError, "'devices' is not a mapped axis"),
    (BATCHED, dict(stats=STATS._replace(mean=np.ones(1))), ValueError, "stats.mean has shape"),
    (BATCHED, dict(stats=STATS._replace(var=np.ones(5))), ValueError, "stats.var has shape"),
    (BATCHED, dict(stats=STATS._replace(var=np.ones(4, int))), TypeError, "stats.var has dtype"),
    (BATCHED, dict(stats=STATS._replace(count=0.5)), ValueError, "stats.count"),
    (BATCHED, dict(stats=tuple(STATS)), TypeError, "must be a RunningStats"),
    (BATCHED, dict(momentum=1.5), ValueError, "momentum is 1.5, but must be between 0 and 1"),
    (BATCHED, dict(momentum=np.float32(-1)), ValueError, "momentum is -1"),
    (BATCHED, dict(momentum=np.ones(4)), TypeError, "must be a real scalar"),
    (BATCHED, dict(virtual_batch_size=0), ValueError, "virtual_batch_size is 0"),
    ([*BATCHED, "group_norm"], dict(activation="gelu"), ValueError, "activation is 'gelu'"),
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


@pytest.mark.parametrize("name", ["training", "epsilon"])
def test_static_arguments_say_so(name):
    with pytest.raises(TypeError, match=f"{name} is traced.*static_argnames"):
        jax.jit(lambda value: jaxnorm.batch_norm(X, **{**BATCH, name: value}))(1)


def test_index_groups_must_cover_the_axis():
    layer = partial(jaxnorm.layer_norm, axis_name="i", axis_index_groups=[[0, 1]])
    with pytest.raises(ValueError, match="each of the 8 shards"):
        jax.vmap(layer, axis_name="i")(X)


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


@pytest.mark.parametrize("seed", range(30))
def test_any_axes(seed):
    """On the kernels wherever one fits, and on XLA elsewhere."""
    rng = np.random.default_rng(seed)
    shape = tuple(map(int, rng.integers(1, 6, rng.integers(1, 6))))
    features, reduced = (np.flatnonzero(rng.random(len(shape)) < 0.5).tolist() for _ in range(2))
    x, dy = draw(seed, shape), draw(seed + 1, shape)
    scale, bias = (draw(seed + i, [shape[axis] for axis in features]) for i in (2, 3))
    layer = partial(jaxnorm.layer_norm, axis=features, reduction_axes=reduced, epsilon=0.1)
    expected = reference.normalize(x, scale, bias, dy, reduced, features, 0.1)
    try:
        with jaxnorm.use_backend("cpu"):
            actual = with_grads(layer, dy, x, scale, bias)
    except ValueError as refusal:
        assert "this order of reduced, feature and other axes" in str(refusal)
        actual = with_grads(layer, dy, x, scale, bias)
    assert_close(actual, expected, floor=1)


def test_a_wider_residual_keeps_its_precision(backend):
    x, residual = draw(0, (3, 40), "bfloat16"), draw(1, (3, 40))
    y, total = jaxnorm.add_rms_norm(x, residual)
    assert (y.dtype, total.dtype) == (x.dtype, residual.dtype)
    exact = reference.wide(x) + reference.wide(residual)
    assert_close((y, total), (exact / np.sqrt(np.mean(exact**2, -1, keepdims=True)), exact))


def test_a_weakly_typed_stream_keeps_its_precision():
    y, total = jaxnorm.add_layer_norm(jax.numpy.full(2, 1000.5), np.array([0, 1], "bfloat16"))
    assert_close((y, total), (np.array([-1, 1]), np.array([1000.5, 1001.5])), 1e-5)
