"""Norms as people write them, and look-alikes. Each is a function of `x`, two vectors and `z`.

`x` and `z` have the shape (4, 8, 8), so that a wrong axis still broadcasts.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name

F32, EPS = jnp.float32, 1e-3
ONE_EPSILON = np.array([EPS], np.float32)
PADDINGS = (np.arange(32).reshape(4, 8, 1) % 3 == 0).astype(np.int32)


def mean(x, axis=-1, **options):
    return jnp.mean(x, axis, keepdims=True, **options)


def total(x, axis=-1):
    return jnp.sum(x, axis, keepdims=True)


def rms(x, axis=-1):
    return x * lax.rsqrt(mean(x**2, axis) + EPS)


def standard(x, axis=-1, **options):
    var = jnp.var(x, axis, keepdims=True, **options)
    return (x - mean(x, axis, **options)) / jnp.sqrt(var + EPS)


def valid(z):
    return (z[..., :1] > -0.5).at[0].set(True).at[:, 0].set(True)


def keras(x, w, b, z):
    gain = lax.rsqrt(x.var((0, 1)) + EPS) * w
    return x * gain[None, None] + (b - x.mean((0, 1)) * gain)[None, None]


def repeated(x, w, b, z):
    groups = x.reshape(4, 8, 2, 4)
    m, v = (jnp.repeat(s, 4, -1)[:, None] for s in (groups.mean((1, 3)), groups.var((1, 3))))
    return (x - m) * lax.rsqrt(v + EPS) * w + b


def masked_by_product(x, w, b, z):
    mask = (z[:, :, :1] > 0).at[0].set(False).astype(x.dtype)  # the first example is all padding
    count = jnp.maximum(total(mask, 1), 1)
    m = total(x * mask, 1) / count
    return (x - m) * lax.rsqrt(total((x - m) ** 2 * mask, 1) / count + EPS) * w


def masked_by_padding(x, w, b, z):
    mask = 1 - (~valid(z)).astype(x.dtype)
    m = total(x * mask, (0, 1)) / mask.sum()
    return (x - m) * lax.rsqrt(total(((x - m) * mask) ** 2, (0, 1)) / mask.sum() + EPS)


def by_paddings(paddings_of, x, w, b, z):
    mask = 1 - paddings_of(z)
    count = jnp.maximum(total(mask, (0, 1)), 1)
    m = total(x * mask, (0, 1)) / count
    return (x - m) * lax.rsqrt(total((x - m) ** 2 * mask, (0, 1)) / count + EPS) * w


def masked_deviations(x, w, b, z):
    mask = valid(z)
    d = jnp.where(mask, x - mean(x, (0, 1), where=mask), 0)
    return d * lax.rsqrt(total(d * d, (0, 1)) / mask.sum() + EPS) * w + b


def scale_after_average(x, w, b, z):
    m, v = mean(x, (0, 1)), x.var((0, 1), keepdims=True)
    average = 0.9 * b + 0.1 * v
    return (x - m) * (lax.rsqrt(v + EPS) * (1 + w)) + b, average


def skip_after_average(x, w, b, z):
    def norm(x):
        m, v = mean(x, (0, 1)), x.var((0, 1), keepdims=True)
        return 0.9 * b + 0.1 * v, (x - m) * lax.rsqrt(v + EPS)

    (first, y), (second, shortcut) = norm(x), norm(x @ z)
    return jax.nn.relu(y + shortcut), first, second


def deviations_as_skip(x, w, b, z):
    m = mean(x)
    d = x - m
    return d * lax.rsqrt(mean(d * d) + EPS) + d, jnp.sin(m)


def twin_deviations(x, w, b, z):
    m = mean(x, 1)
    d = x - m
    return d * lax.rsqrt(mean(d * d, 1) + EPS), rms(x - m)


def with_statistics(x, w, b, z):
    m, v = mean(x, (0, 1)), x.var((0, 1), keepdims=True)
    penalty = jnp.sum(m**2 + jnp.log(v))
    return (x - m) / jnp.sqrt(v + EPS) * w + b, penalty, v * 32 / 31


def scale_from_statistics(x, w, b, z):
    v = mean(x**2, (0, 1))
    return x * lax.rsqrt(v + EPS) * jnp.tanh(v)


def two_blocks(x, w, b, z):
    x = x + rms(z) * w
    return x, standard(x)


def reduce_precision(x):
    return lax.reduce_precision(x, jnp.finfo(x.dtype).nexp, jnp.finfo(x.dtype).nmant)


def gemma_3n(x, w, b, z):
    x = reduce_precision(x)
    return x * lax.rsqrt(reduce_precision(mean(jnp.square(x))) + EPS) * (1 + w)


L, R, U = "layer_norm", "rms_norm", "l2_normalize"
B, G, N = "batch_norm", "group_norm", "instance_norm"

# Each with what is found: a layer and its neighbours, for each norm.
NORMS = {
    "mean square": (lambda x, w, b, z: rms(x) * w, [R, "scale"]),
    "two passes": (lambda x, w, b, z: rms(x - mean(x)) * w + b, [L, "scale", "bias"]),
    "var": (lambda x, w, b, z: standard(x) * w + b, [L, "scale", "bias"]),
    "std": (lambda x, w, b, z: (x - mean(x)) / x.std(-1, keepdims=True), [L]),
    "clipped": (lambda x, w, b, z: jax.nn.standardize(x), [L]),
    "not clipped": (
        lambda x, w, b, z: (x - mean(x)) * (mean(x * x) - mean(x) ** 2 + EPS) ** -0.5,
        [L],
    ),
    "where": (lambda x, w, b, z: standard(x, (0, 1), where=valid(z)) * w, [B, "mask", "scale"]),
    "product with a mask": (masked_by_product, [N, "mask", "scale"]),
    "one less padding": (masked_by_padding, [B, "mask"]),
    "epsilon as an argument": (
        lambda x, w, b, z: jax.checkpoint(lambda x, e: x * lax.rsqrt(mean(x * x) + e))(x, EPS),
        [R],
    ),
    "one example at a time": (
        lambda x, w, b, z: jax.vmap(jax.vmap(lambda row: jax.nn.relu(rms(row) * w + b)))(x),
        [R, "scale", "bias", "relu"],
    ),
    "length": (lambda x, w, b, z: x * lax.rsqrt(total(jnp.abs(x) ** 2) + EPS), [U]),
    "max of length": (
        lambda x, w, b, z: x / jnp.maximum(jnp.linalg.norm(x, axis=1, keepdims=True), 2.5),
        [U],
    ),
    "max of squares": (lambda x, w, b, z: x * lax.rsqrt(jnp.maximum(total(x * x), 7.0)), [U]),
    "min of inverse": (lambda x, w, b, z: x * jnp.minimum(lax.rsqrt(total(x * x)), 0.35), [U]),
    "length plus epsilon": (lambda x, w, b, z: x / (jnp.sqrt(total(x * x)) + 0.1), [U]),
    "reciprocal": (
        lambda x, w, b, z: x * jnp.reciprocal(jnp.sqrt(mean(jnp.power(x, 2.0)) + EPS)),
        [R],
    ),
    "one plus scale": (lambda x, w, b, z: rms(x) * (1 + w), [R, "scale"]),
    "cast before scale": (lambda x, w, b, z: w * rms(x.astype(F32)).astype(x.dtype), [R, "scale"]),
    "scale first": (lambda x, w, b, z: w * x * lax.rsqrt(mean(x * x) + EPS), [R, "scale"]),
    "for each example": (
        lambda x, w, b, z: standard(x) * (1 + z[:, :1]) + z[:, 1:2],
        [L, "scale", "bias"],
    ),
    "einsum": (lambda x, w, b, z: jnp.einsum("ijk,k->ijk", rms(x), w), [R, "scale"]),
    "einsum of squares": (
        lambda x, w, b, z: x / jnp.sqrt(jnp.einsum("ijk,ijk->ij", x, x) / 8 + EPS)[..., None],
        [R],
    ),
    "keras": (keras, [B, "scale", "bias"]),
    "scale on another axis": (lambda x, w, b, z: standard(x) * w[:, None], [L, "scale"]),
    "transposed": (lambda x, w, b, z: x.mT * lax.rsqrt(mean(x**2) + EPS).mT * w, [R, "scale"]),
    "channels first": (lambda x, w, b, z: standard(x, 1) * w[:, None], [L, "scale"]),
    "instance": (lambda x, w, b, z: standard(x, 1) * w, [N, "scale"]),
    "mean of means": (lambda x, w, b, z: x * lax.rsqrt(mean(mean(x**2), 1) + EPS), [R]),
    "reshaped groups": (
        lambda x, w, b, z: jax.nn.silu(
            standard(x.reshape(4, 8, 2, 4), (1, 3)).reshape(x.shape) * w
        ),
        [G, "scale", "silu"],
    ),
    "repeated groups": (repeated, [G, "scale", "bias"]),
    "named": (
        lambda x, w, b, z: checkpoint_name(rms(checkpoint_name(x, "x")), "h") * w,
        [R],
    ),
    "reduce_precision": (gemma_3n, [R, "scale"]),
    "add before": (lambda x, w, b, z: (rms(t := x + z), jnp.sin(t)), [R, "residual"]),
    "add after": (lambda x, w, b, z: rms(x) * w + z + jnp.sin(z), [R, "scale", "skip"]),
    "add itself": (lambda x, w, b, z: x + rms(x), [R, "skip"]),
    "one add for two": (two_blocks, [R, "scale", "skip"], [L]),
    "relu": (lambda x, w, b, z: jax.nn.relu(standard(x, (0, 1))), [B, "relu"]),
    "add and relu": (lambda x, w, b, z: jax.nn.relu(z + standard(x, (0, 1))), [B, "skip", "relu"]),
    "gate": (lambda x, w, b, z: rms(x) * w * jax.nn.silu(z), [R, "scale"]),
    "gate before": (lambda x, w, b, z: rms(x * jax.nn.silu(z)), [R]),
    "bias before": (lambda x, w, b, z: with_statistics(x + b, w, b, z), [B, "scale", "bias"]),
    "statistics in the loss": (with_statistics, [B, "scale", "bias"]),
    "scale from statistics": (scale_from_statistics, [R, "scale"]),
    "used twice": (lambda x, w, b, z: ((h := rms(x)) * w, h), [R]),
    "maximum is no relu": (lambda x, w, b, z: jnp.maximum(rms(x.at[:, :, 0].set(0)), 0), [R]),
    "rounding by adding": (
        lambda x, w, b, z: (rms(x) * w + b + 12582912.0) - 12582912.0,
        [R, "scale", "bias"],
    ),
    "straight through": (lambda x, w, b, z: leaky(rms(x)), [R]),
    "unbiased": (lambda x, w, b, z: (x - mean(x)) / x.std(-1, ddof=1, keepdims=True), [L]),
    "unbiased by hand": (lambda x, w, b, z: (d := x - mean(x)) / jnp.sqrt(total(d * d) / 7), [L]),
    "outside": (lambda x, w, b, z: (x - mean(x)) / (x.std(-1, keepdims=True) + EPS), [L]),
    "epsilon of shape (1,)": (lambda x, w, b, z: x * lax.rsqrt(mean(x * x) + ONE_EPSILON), [R]),
    "integer paddings": (partial(by_paddings, lambda z: ~valid(z)), [B, "mask", "scale"]),
    "constant paddings": (partial(by_paddings, lambda z: PADDINGS), [B, "mask", "scale"]),
    "paddings by where": (
        partial(by_paddings, lambda z: jnp.where(valid(z), 0.0, 1.0)),
        [B, "mask", "scale"],
    ),
    "masked deviations": (masked_deviations, [B, "mask", "scale"]),
    "scale after the average": (scale_after_average, [B, "scale", "bias"]),
    "skip after the average": (skip_after_average, [B], [B, "skip", "relu"]),
    "its sum as its skip": (lambda x, w, b, z: rms(t := x + z) + t, [R, "skip"]),
    "its deviations as its skip": (deviations_as_skip, [L]),
    "an addend as its bias": (
        lambda x, w, b, z: rms(w + (v := b[None][0])) + v,
        [R, "residual", "bias"],
    ),
    "a twin of its deviations": (twin_deviations, [N], [R]),
    "stopped scale": (lambda x, w, b, z: rms(x) * lax.stop_gradient(w), [R, "scale"]),
}


@jax.custom_jvp
def leaky(x):
    """It has the value of a ReLU, and another derivative."""
    return jax.nn.relu.fun(x)


leaky.defjvp(lambda primals, tangents: (leaky(primals[0]), tangents[0]))


@jax.custom_jvp
def own_rule(x):
    return rms(x)


own_rule.defjvp(lambda primals, tangents: (rms(primals[0]), tangents[0]))


def running_mix(x, w, b, z):
    m, v = 0.1 * mean(x, (0, 1)) + 0.9 * b, 0.1 * x.var((0, 1), keepdims=True) + 0.9 * w**2
    return (x - m) * lax.rsqrt(v + EPS)


def weighted(x, w, b, z):
    return x * lax.rsqrt(total(x * x * jnp.abs(z)) / total(jnp.abs(z)) + EPS)


# Each with words of the reason.
LOOK_ALIKES = {
    "rms_scaling": (lambda x, w, b, z: x * lax.rsqrt(x.var(-1, keepdims=True) + EPS), "same mean"),
    "stopped mean": (
        lambda x, w, b, z: (x - mean(x)) * lax.rsqrt(mean(x**2) - lax.stop_gradient(mean(x)) ** 2),
        "stop_gradient",
    ),
    "stopped variance": (
        lambda x, w, b, z: x * lax.rsqrt(lax.stop_gradient(mean(x**2))),
        "stop_gradient",
    ),
    "learned epsilon": (lambda x, w, b, z: x * lax.rsqrt(mean(x**2) + w[0] ** 2), "epsilon"),
    "running mix": (running_mix, "mixed"),
    "of x, applied to x @ W": (
        lambda x, w, b, z: x @ z * lax.rsqrt(mean(x**2) + EPS),
        "not applied",
    ),
    "cumulative": (
        lambda x, w, b, z: x * lax.rsqrt(jnp.cumsum(x**2, -1) / jnp.arange(1, 9) + EPS),
        "cumsum",
    ),
    "wrong axis": (
        lambda x, w, b, z: x * lax.rsqrt(jnp.mean(x**2, 2)[:, None] + EPS),
        "other axes",
    ),
    "mean on another axis": (
        lambda x, w, b, z: (x - mean(x, 1)) / x.std(2, keepdims=True),
        "same mean",
    ),
    "tiled groups": (
        lambda x, w, b, z: (
            x * lax.rsqrt(jnp.tile(jnp.mean(x.reshape(4, 8, 2, 4) ** 2, -1), 4) + EPS)
        ),
        "not applied",
    ),
    "weights": (weighted, "sums something other"),
    "paddings of any number": (partial(by_paddings, lambda z: z[..., :1].astype(int)), "to bool"),
    "sign lost": (lambda x, w, b, z: jnp.abs(x) * lax.rsqrt(mean(x**2) + EPS), "not applied"),
    "rounded statistic": (
        lambda x, w, b, z: x * lax.rsqrt(mean(x**2)).astype(jnp.bfloat16),
        "rounds",
    ),
    "tiny epsilon": (lambda x, w, b, z: x * lax.rsqrt(mean(x**2) + 1e-37), "too small"),
    "own derivative": (lambda x, w, b, z: own_rule(x), "rule of its own"),
}
