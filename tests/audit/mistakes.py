"""Norms with one mistake each, and sound code that looks like them. All take an (8, 8) array."""

import haiku as hk
import jax
import jax.numpy as jnp
import optax
from flax import linen as nn
from jax import lax

import jaxnorm

F16, BF16, F32 = jnp.float16, jnp.bfloat16, jnp.float32
KEY = jax.random.key(0)


def mean(x, axis=-1):
    return x.mean(axis, keepdims=True)


def total(x):
    return x.sum(-1, keepdims=True)


def length(x):
    return jnp.linalg.norm(x, axis=-1, keepdims=True)


def rms(x, epsilon=1e-6):
    return x * lax.rsqrt(mean(x**2) + epsilon)


def linen(layer):
    return lambda x: layer.init_with_output(KEY, x)[0]


def haiku(function):
    model = hk.transform_with_state(function)
    return lambda x: model.apply(*model.init(KEY, jnp.ones(x.shape, x.dtype)), None, x)[0]


def in_dtype(dtype, function):
    return lambda x: function(x.astype(dtype)).astype(F32)


def one_pass(x):
    return (x - mean(x)) * lax.rsqrt(mean(x * x) - mean(x) ** 2 + 1e-5)


def wide_means(x):
    m, m2 = (a.mean(-1, keepdims=True, dtype=F32) for a in (x, x * x))
    return (x - m) / jnp.sqrt(jnp.maximum(m2 - m * m, 0) + 1e-5)


def narrowed_variance(x):
    return x * lax.rsqrt((mean(x.astype(F32) ** 2) + 1e-12).astype(F16))


def einsum_rms(x):
    return x / jnp.sqrt(jnp.einsum("ij,ij->i", x, x) / 8 + 1e-6)[:, None]


def checked_length(x):
    return jnp.where(length(x) > 0, x / length(x), 0)


def checked_once(x):
    n = length(x)
    return jnp.where(n > 0, x / n, 0)


def centred_wrongly(x):
    return rms(x - x.mean(-1))


MISTAKES = {
    "overflow": {
        "square": in_dtype(F16, rms),
        "length": in_dtype(F16, lambda x: x / jnp.sqrt(total(x * x) + 1e-4)),
        "cast too late": in_dtype(F16, lambda x: x * lax.rsqrt(mean((x**2).astype(F32)) + 1e-6)),
        "kept": in_dtype(F16, lambda x: x * lax.rsqrt(lax.stop_gradient(mean(x**2)) + 1e-6)),
        "haiku": in_dtype(F16, haiku(lambda x: hk.RMSNorm(-1)(x))),
    },
    "cancellation": {
        "by hand": in_dtype(BF16, one_pass),
        "only the squares": in_dtype(BF16, wide_means),
        "standardize": in_dtype(BF16, jax.nn.standardize),
        "flax": in_dtype(BF16, linen(nn.LayerNorm(dtype=BF16, force_float32_reductions=False))),
    },
    "epsilon": {
        "none": lambda x: x / length(x),
        "none, centred": lambda x: (x - mean(x)) / x.std(-1, keepdims=True),
        "zero": linen(nn.RMSNorm(epsilon=0.0)),
        "negative": lambda x: rms(x, -1e-5),
        "subtracted": lambda x: x / jnp.sqrt(mean(x**2) - 1e-5),
        "lost in float16": in_dtype(F16, lambda x: x / jnp.sqrt(x.var() + 1e-12)),
        "lost in a cast": in_dtype(F16, narrowed_variance),
    },
    "large epsilon": {
        "features": linen(nn.LayerNorm(12)),
        "masked": lambda x: jax.nn.standardize(x, epsilon=12, where=x < 9),
        "sign of the exponent": lambda x: rms(x, 1e5),
        "ours": lambda x: jaxnorm.layer_norm(x, epsilon=8.0),
    },
    "gradient": {
        "added": lambda x: x / (length(x) + 1e-6),
        "floor": lambda x: x / jnp.maximum(length(x), 1e-12),
        "clip": lambda x: x / jnp.clip(length(x), min=1e-12),
        "std": lambda x: (x - mean(x)) / (x.std(-1, keepdims=True, ddof=1) + 1e-6),
        "ceiling": lambda x: x * jnp.minimum(lax.rsqrt(total(x * x)), 1e12),
        "one where": checked_once,
        "one where, written twice": checked_length,
    },
    "one value": {
        "last axis": lambda x: linen(nn.LayerNorm())(x[..., None])[..., 0],
        "batch of one": lambda x: linen(nn.BatchNorm(False))(x.reshape(1, 64)).reshape(8, 8),
        "groups": linen(nn.GroupNorm(8)),
        "no spatial axis": linen(nn.InstanceNorm()),
        "ours": lambda x: jaxnorm.layer_norm(x[..., None])[..., 0],
    },
    "axes": {
        "root": lambda x: x * lax.rsqrt(jnp.mean(x**2, -1) + 1e-6),
        "mean": centred_wrongly,
        "both": lambda x: (x - x.mean(1)) / jnp.sqrt(x.var(1) + 1e-6),
        "new axis": lambda x: x / jnp.sqrt(jnp.einsum("ij,ij->i", x, x) + 1e-6)[None],
    },
}


def batch_norm(update):
    """A function of the running mean and a batch, which returns the next one and the output."""

    def step(running, x):
        m, v = x.mean(0), x.var(0)
        return update(running, m), (x - m) * lax.rsqrt(v + 1e-5)

    return step


def flax_batch_norm(momentum):
    def step(running, x):
        layer = nn.BatchNorm(False, momentum=momentum, use_scale=False, use_bias=False)
        stats = {"batch_stats": {"mean": running, "var": running + 1}}
        y, new = layer.apply(stats, x, mutable=True)
        return new["batch_stats"]["mean"], y

    return step


def our_batch_norm(momentum):
    def step(running, x):
        stats = jaxnorm.init_stats(8)._replace(mean=running)
        y, new = jaxnorm.batch_norm(x, None, None, stats, training=True, momentum=momentum)
        return new.mean, y

    return step


# Each takes the weight of the old average.
AVERAGES = {
    "blend": lambda w: batch_norm(lambda old, new: w * old + (1 - w) * new),
    "step": lambda w: batch_norm(lambda old, new: old - (old - lax.stop_gradient(new)) * (1 - w)),
    "optax": lambda w: batch_norm(lambda old, new: optax.incremental_update(new, old, 1 - w)),
    "flax": flax_batch_norm,
    "ours": our_batch_norm,
}


def two_wheres(x):
    squares = total(x * x)
    return x / jnp.sqrt(jnp.where(squares > 0, squares, 1))


def guarded_input(x):
    return x / length(jnp.where(jnp.all(x == 0, -1, keepdims=True), 1, x))


@jax.custom_jvp
def with_own_rule(x):
    return x / (length(x) + 1e-6)


with_own_rule.defjvp(lambda primals, tangents: (with_own_rule(*primals), *tangents))


def random_direction(x):
    noise = jax.random.normal(KEY, x.shape)
    return x + noise / length(noise)


def normalized_gradient(x):
    gradient = jax.grad(lambda x: jnp.sin(x @ x).sum())(x)
    return x - gradient / (jnp.linalg.norm(gradient) + 1e-7)


def across_members(x):
    return x * lax.rsqrt(lax.pmean(x * x, "i") + 1e-6)


def mixed_variance(x):
    return x * lax.rsqrt(0.25 * jnp.abs(x[0]) + 0.75 * x.var(0) + 1e-5)


SOUND = {
    "float32 statistics": in_dtype(F16, lambda x: rms(x.astype(F32)).astype(F16)),
    "float32 products": in_dtype(
        F16,
        lambda x: (
            x * lax.rsqrt(jnp.einsum("ij,ij->i", x, x, preferred_element_type=F32) + 1e-6)[:, None]
        ),
    ),
    "scaled by its largest": in_dtype(F16, lambda x: rms(x / (jnp.abs(x).max() + 1))),
    "squashed": in_dtype(F16, lambda x: rms(jnp.tanh(x))),
    "bfloat16 squares": in_dtype(BF16, rms),
    "two passes in bfloat16": in_dtype(BF16, lambda x: rms(x - mean(x))),
    "one pass in float32": one_pass,
    "einsum": einsum_rms,
    "epsilon in the mean": lambda x: x * lax.rsqrt(mean(x * x + 1e-6)),
    "epsilon on the input": lambda x: x / length(x + 1e-8),
    "epsilon times the size": lambda x: x * lax.rsqrt(total(x * x) + 8 * 0.2),
    "epsilon twice": lambda x: x / (jnp.sqrt(total(x * x) + 1e-12) + 1e-6),
    "learned epsilon": lambda x: x * lax.rsqrt(mean(x * x) + jnp.exp(x[0, 0])),
    "floor under the root": lambda x: x * lax.rsqrt(jnp.maximum(total(x * x), 1e-12)),
    "two wheres": two_wheres,
    "guarded input": guarded_input,
    "safe norm": lambda x: x / optax.safe_norm(x, 1e-6, axis=-1, keepdims=True),
    "a rule of its own": with_own_rule,
    "constant divisor": lambda x: x / lax.stop_gradient(length(x) + 1e-6),
    "target": lambda x: x - lax.stop_gradient(x / (length(x) + 1e-6)),
    "unit ball": lambda x: x / jnp.maximum(length(x), 1),
    "clipping": lambda x: x * jnp.minimum(1, 5 / (length(x) + 1e-6)),
    "clipping by where": lambda x: jnp.where(length(x) > 5, x / length(x) * 5, x),
    "optax's clipping": lambda x: optax.clip_by_global_norm(1.0).update(x, ())[0],
    "random direction": random_direction,
    "normalized gradient": normalized_gradient,
    "times its length": lambda x: x * length(x),
    "local response": lambda x: x / jnp.sqrt(1 + jnp.cumsum(x * x, -1)),
    "columns": lambda x: (x - x.mean(0)) / jnp.sqrt(x.var(0) + 1e-6),
    "transposed": lambda x: x.T * lax.rsqrt(jnp.mean(x**2, -1) + 1e-6),
    "repeated groups": lambda x: (
        x * lax.rsqrt(jnp.repeat(jnp.mean(x.reshape(8, 2, 4) ** 2, -1), 4, -1) + 1e-6)
    ),
    "two means": lambda x: rms(x - x.mean(0) - x.mean(1)[:, None]),
    "means in stages": lambda x: x * lax.rsqrt(mean(mean(x[None] ** 2, 0))[0] + 1e-6),
    "one example a member": jax.vmap(across_members, axis_name="i"),
    "mixed variance": mixed_variance,
}
