"""For each guard of the matcher, a program that would be misread, or would crash it, without it.

Each is a function of `x`, two vectors and `z`, as in `spellings.py`.
"""

import math
import random
from contextlib import suppress

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fuse_support import assert_same_everywhere, found
from jax import P, lax
from spellings import EPS, B, L, R, leaky, mean, rms, standard, total, valid
from support import draw

import jaxnorm
from jaxnorm._fuse import layouts

ARGS = draw(0, (4, 8, 8), mean=0.3), draw(1, 8), draw(2, 8), draw(3, (4, 8, 8))
MASK = valid(ARGS[3])
pytestmark = pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
MESH = jax.make_mesh((jax.device_count(),), ("i",), (jax.sharding.AxisType.Auto,))


def over(square, x):
    return x * lax.rsqrt(square + EPS)


def ms(x):
    return mean(x * x)


def root(x):
    return jnp.sqrt(ms(x))


def masked(x, count=lambda n: n, inside=lambda v: v):
    """A masked mean square."""
    return total(jnp.where(MASK, inside(x * x), 0), 1) / count(total(MASK, 1))


def on_shards(function):
    return jax.shard_map(function, mesh=MESH, in_specs=P("i"), out_specs=P("i"), check_vma=False)


def on_a_grid(function):
    mesh = jax.make_mesh((2, 2), ("i", "j"), (jax.sharding.AxisType.Auto,) * 2)
    spec = P(("i", "j"))
    return jax.shard_map(function, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)


def pair_mean(value, name):
    return lax.pmean(value, name, axis_index_groups=[[0, 1]])


def with_a_varying_scale(function, x, w):
    """`x` is the same on all shards, and so is every result but the first."""
    specs = dict(in_specs=(P(), P("i")), out_specs=(P("i"), P()))
    return jax.shard_map(function, mesh=MESH, **specs)(x, w.reshape(-1, 1, 1)[:4])


def split(x, *spec):
    return lax.with_sharding_constraint(x, jax.NamedSharding(MESH, P(*spec)))


def repeat(function, times, value):
    for _ in range(times):
        value = function(value)
    return value


def with_rule(value, rule):
    function = jax.custom_jvp(value)
    function.defjvp(lambda primals, tangents: rule(function, *primals, *tangents))
    return function


def floor(y):
    return jnp.maximum(y, 0)


def gated(y, tangent, bound=0):
    return lax.select(y > bound, tangent, jnp.zeros_like(y))


def donating(a):
    return jax.jit(jnp.sin, donate_argnums=0)(a)


def early(x, later):
    """A batch norm whose statistics are used before `later` makes its scale."""
    m, var = mean(x, (0, 1)), x.var((0, 1), keepdims=True)
    used, (scale, *others) = jnp.sin(var), later()
    return (x - m) * lax.rsqrt(var + EPS) * scale, used, others


def scaled_by_a_norm(x, w):
    inverse = lax.rsqrt(ms(w) + EPS)
    return early(x, lambda: [w * inverse])


def scaled_by_its_variance(x):
    m, var = mean(x, (0, 1)), x.var((0, 1), keepdims=True)
    scale = var.astype("bfloat16").astype(x.dtype)
    return (x - m) * lax.rsqrt(var + EPS) * scale


def mixed_masking(x):
    count = jnp.maximum(total(MASK, 1), 1)
    d = jnp.where(MASK, x - total(x * MASK, 1) / count, 0)
    return over(total(d * d, 1) / count, d)


def checked(value, count, bound=0, otherwise=np.nan):
    return jnp.where(count > bound, value, otherwise)


# Each with words of the reason why it is kept.
KEPT = {
    # Algebra
    "too many terms": (
        lambda x, w, b, z: over(ms(x), x * 1 + sum(jnp.roll(w, i) * x for i in range(40))),
        "not a norm",
    ),
    "infinite epsilon": (lambda x, w, b, z: x * lax.rsqrt(ms(x) + np.inf), "epsilon"),
    "divided by a sum": (lambda x, w, b, z: x / (root(x) + w), "divides by something"),
    "divided by a mask": (lambda x, w, b, z: x / (root(x) * MASK), "divides by something"),
    "a slice of the statistics": (lambda x, w, b, z: over(ms(x)[:1], x), "slice"),
    "a slice of a shuffled stack": (
        lambda x, w, b, z: over(jnp.stack([ms(x), mean(x)]).reshape(4, 2, 8, 1)[:, 0], x),
        "slice",
    ),
    "half of a stack": (
        lambda x, w, b, z: over(jnp.concatenate([ms(x), mean(x)])[:4], x),
        "concatenates",
    ),
    "half of the statistics": (
        lambda x, w, b, z: over(jnp.tile(ms(x)[:2], (2, 1, 1)), x),
        "slice",
    ),
    "a sum of inverse sums": (
        lambda x, w, b, z: over(mean(1 / ms(x), 1), x),
        "sums something",
    ),
    "a sum of masked sums": (
        lambda x, w, b, z: over(total(ms(x) * MASK, 1) / 8, x),
        "sums something",
    ),
    "two masks": (
        lambda x, w, b, z: over(masked(x, inside=lambda v: v * (z > 0)), x),
        "sums something",
    ),
    "a mask on a broadcast": (
        lambda x, w, b, z: over(mean((y := x[0]) * y * (z > 0), (0, 2), where=z > 0)[0], y),
        "sums something",
    ),
    "summed twice across": (
        lambda x, w, b, z: on_shards(
            lambda x: over(
                lax.pmean(lax.pmean(ms(x), "i", axis_index_groups=[[0, 1], [2, 3]]), "i"), x
            )
        )(x),
        "twice",
    ),
    "uneven groups": (
        lambda x, w, b, z: on_shards(
            lambda x: over(lax.psum(ms(x), "i", axis_index_groups=[[0], [1, 2, 3]]), x)
        )(x),
        "differ in size",
    ),
    "groups and then an axis": (
        lambda x, w, b, z: on_a_grid(lambda x: over(lax.pmean(pair_mean(ms(x), "i"), "j"), x))(x),
        "twice",
    ),
    "an axis and then groups": (
        lambda x, w, b, z: on_a_grid(lambda x: over(pair_mean(lax.pmean(ms(x), "i"), "j"), x))(x),
        "twice",
    ),
    "axes that overlap": (
        lambda x, w, b, z: on_a_grid(
            lambda x: over(lax.pmean(lax.pmean(ms(x), "i"), ("i", "j")), x)
        )(x),
        "twice",
    ),
    "a term that is a slice": (lambda x, w, b, z: over(ms(x) + mean(x, (1, 2))[:1], x), "slice"),
    "a slice of a transposed stack": (
        lambda x, w, b, z: over(
            jnp.stack([s := ms(x), s, mean(x), s])
            .reshape(2, 2, 4, 8, 1)
            .swapaxes(0, 1)
            .reshape(4, 4, 8, 1)[1],
            x,
        ),
        "slice",
    ),
    "a term that is a slice of x": (lambda x, w, b, z: over(ms(w) + w[:1], w), "slice"),
    # Constants
    "an epsilon that wraps around": (
        lambda x, w, b, z: x * lax.rsqrt(ms(x) + (jnp.int32(1103515245) * 4).astype(float)),
        "no constant",
    ),
    "an epsilon of whole numbers": (
        lambda x, w, b, z: x * lax.rsqrt(ms(x) + lax.div(3, 2).astype(float) * 2),
        "no constant",
    ),
    "an epsilon with an option": (
        lambda x, w, b, z: x * lax.rsqrt(ms(x) + lax.sqrt(0.1, accuracy=lax.AccuracyMode.HIGHEST)),
        "no constant",
    ),
    "a mask of 0 and 2": (
        lambda x, w, b, z: over(total(x * x * (m := 2 - MASK), 1) / total(m, 1), x),
        "to bool",
    ),
    "a constant mask of 0 and 2": (
        lambda x, w, b, z: over(
            total(x * x * (m := jnp.asarray(np.arange(8.0) % 2 * 2))) / m.sum(), x
        ),
        "to bool",
    ),
    # Reading
    "too deep": (lambda x, w, b, z: over(ms(x), repeat(jnp.negative, 1000, x)), "not applied"),
    "a count in int8": (
        lambda x, w, b, z: over(masked(x, lambda n: n.astype("int8")), x),
        "no constant",
    ),
    "a count that is cut": (
        lambda x, w, b, z: over(masked(x, lambda n: (n / 2).astype(int) * 2.0), x),
        "no constant",
    ),
    "a count plus one": (
        lambda x, w, b, z: over(masked(x, lambda n: n + 1.0), x),
        "divides by something",
    ),
    "a count of at least two": (
        lambda x, w, b, z: over(masked(x, lambda n: jnp.maximum(n, 2)), x),
        "no constant",
    ),
    "a floor on an inverse count": (
        lambda x, w, b, z: over(masked(x, lambda n: 1 / jnp.maximum(1 / n, 0.5)), x),
        "no constant",
    ),
    "epsilon under a floored count": (
        lambda x, w, b, z: x * lax.rsqrt(masked(x, lambda n: jnp.maximum(n, 1), lambda v: v + 1)),
        "by its floor",
    ),
    "a negative variance": (lambda x, w, b, z: over(-ms(x), x), "other than a variance"),
    "a negative epsilon": (lambda x, w, b, z: x * lax.rsqrt(ms(x) - EPS), "negative"),
    "a negative epsilon outside": (lambda x, w, b, z: x / (root(x) - EPS), "divides by something"),
    "a negated root": (lambda x, w, b, z: x / (EPS - root(x)), "divides by something"),
    "two epsilons": (lambda x, w, b, z: x / (jnp.sqrt(ms(x) + 1) + 1), "divides by something"),
    "epsilon on the inverse": (lambda x, w, b, z: x / (1 / root(x) + 1), "divides by something"),
    "a floor and an epsilon": (
        lambda x, w, b, z: x * lax.rsqrt(jnp.maximum(ms(x) + 1, 2)),
        "clips",
    ),
    "a floor before epsilon": (lambda x, w, b, z: over(jnp.maximum(ms(x), 1), x), "clips"),
    "a floor that is reached": (
        lambda x, w, b, z: x * lax.rsqrt(jnp.maximum(ms(x) - 1, 0) + 2),
        "clips",
    ),
    "a floor that varies": (lambda x, w, b, z: x / jnp.maximum(root(x), w), "clips a value"),
    "a floor on the mean": (
        lambda x, w, b, z: (x - floor(mean(x))) / x.std(-1, keepdims=True),
        "clips a value",
    ),
    "a ceiling on the root": (lambda x, w, b, z: x / jnp.minimum(root(x), 1), "clips a value"),
    "a ceiling that varies": (lambda x, w, b, z: x * jnp.minimum(1 / root(x), w), "clips a value"),
    "a cube": (lambda x, w, b, z: x / root(x) ** 3, "power"),
    "a power that broadcasts": (lambda x, w, b, z: x * ms(x) ** jnp.full(x.shape, -0.5), "power"),
    "a term times zero": (lambda x, w, b, z: over(ms(x) + 0 * mean(x, 1), x), "by zero"),
    "a term that is then times zero": (
        lambda x, w, b, z: over(ms(x) + mean(x, 1) * 0, x),
        "by zero",
    ),
    "an input that is rounded": (
        lambda x, w, b, z: over(ms(x), x + 12582912.0 - 12582912.0),
        "not",
    ),
    "a scale over itself": (lambda x, w, b, z: over(ms(x) * w / w, x), "by itself"),
    "a select by index": (
        lambda x, w, b, z: over(lax.select_n(MASK.astype(int), 0 * z[..., :1], ms(x)), x),
        "selects",
    ),
    "a check of another count": (
        lambda x, w, b, z: over(checked(ms(x), total(MASK, 1)), x),
        "selects",
    ),
    "a check of the mean": (
        lambda x, w, b, z: (x - mean(x)) * lax.rsqrt(checked(x.var(-1, keepdims=True), mean(x))),
        "selects",
    ),
    "a check for two values": (
        lambda x, w, b, z: over(checked(masked(x), total(MASK, 1), bound=1), x),
        "selects",
    ),
    "a check that gives one": (
        lambda x, w, b, z: over(checked(masked(x), total(MASK, 1), otherwise=1), x),
        "selects",
    ),
    # Matching
    "differentiated": (lambda x, w, b, z: jax.jvp(rms, [x], [z]), "inside grad"),
    "squares of integers": (lambda x, w, b, z: over(ms(n := x.astype(int)), n), "int32"),
    "x and its transpose": (lambda x, w, b, z: over(ms(x), x + x.mT), "not a norm"),
    "two divisors": (lambda x, w, b, z: x * (1 / root(x) + lax.rsqrt(ms(x) + 1)), "not a norm"),
    "no divisor": (lambda x, w, b, z: x * jnp.stack([1 / root(x), mean(x)])[1], "not a norm"),
    "x is broadcast": (lambda x, w, b, z: over(ms(y := x[0]), y * z), "other axes"),
    "x times its mean": (lambda x, w, b, z: over(ms(x), x * mean(x)), "not a norm"),
    "x squared": (lambda x, w, b, z: over(ms(x), x * x), "not a norm"),
    "another mask on the result": (
        lambda x, w, b, z: over(ms(x), jnp.where(MASK, x, 0)),
        "another mask",
    ),
    "a masked factor": (
        lambda x, w, b, z: x * jnp.where(MASK, lax.rsqrt(masked(x) + EPS), 0),
        "masks the factor",
    ),
    "a single value": (lambda x, w, b, z: over(ms(y := x[..., :1]), y), "single value"),
    # Placing
    "a product and a where": (lambda x, w, b, z: mixed_masking(x), "by a product"),
    "sharded statistics": (lambda x, w, b, z: over(split(ms(x), "i"), x), "sharding"),
    "a sharded transpose": (
        lambda x, w, b, z: over(ms(x), split(x.mT, None, "i").mT),
        "sharding",
    ),
    "a donation within": (lambda x, w, b, z: ((s := ms(x)), donating(z), over(s, x)), "donates"),
}


@pytest.mark.parametrize("name", KEPT)
def test_it_is_kept(name):
    function, words = KEPT[name]
    rows = jaxnorm.audit(function, *ARGS).rows
    assert {row.status for row in rows} == {"kept"} and words in rows[0].reason


def sixes(x):
    return x[:3, :2, 0]


def own(x, **options):
    with jaxnorm.use_backend("auto"):
        return jaxnorm.rms_norm(x, **options)


# Each with all that may be taken in.
LIMITED = {
    "a reshape that cuts across a transpose": (
        lambda x, w, b, z: rms(sixes(x)).T.reshape(3, 2).T + sixes(z).T,
        [R],
    ),
    "a scale that cuts across the rows": (
        lambda x, w, b, z: rms(sixes(x)).reshape(2, 3) * w[:3],
        [R],
    ),
    "a constant condition": (lambda x, w, b, z: x * jnp.where(True, 1 / root(x), 0), [R]),
    "a scale beside a token": (
        lambda x, w, b, z: rms(x) * lax.optimization_barrier((w, lax.create_token()))[0],
        [R, "scale"],
    ),
    "a mask as a scale": (lambda x, w, b, z: rms(x) * (w > 0), [R, "scale"]),
    "an absolute value that is used too": (
        lambda x, w, b, z: (over(mean((a := abs(x)) ** 2), x), a),
        [R],
    ),
    "a reshape after a sharding": (lambda x, w, b, z: split(rms(x), "i").reshape(32, 8) * w, [R]),
    "a total that is the same on all shards": (
        lambda x, w, b, z: with_a_varying_scale(
            lambda x, w: (rms(t := x + jnp.sin(x)) * w, t), x, w
        ),
        [R, "scale"],
    ),
    "a statistic that is the same on all shards": (
        lambda x, w, b, z: with_a_varying_scale(lambda x, w: (over(s := ms(x), x) * w, s), x, w),
        [R, "scale"],
    ),
    "a sharded scale": (lambda x, w, b, z: rms(x) * split(w, "i"), [R, "scale"]),
    "a result that is used too": (lambda x, w, b, z: (jnp.sin(y := rms(x)), y * w), [R]),
    "a where after it": (
        lambda x, w, b, z: jnp.where(MASK, over(masked(x), x), 0),
        [R, "mask"],
    ),
    "a large constant": (lambda x, w, b, z: jnp.sin(rms(x) + 12582912.0), [R]),
    "a small constant that rounds": (lambda x, w, b, z: rms(x) + 48.0 - 48.0, [R]),
    "a scale that has no kernel": (lambda x, w, b, z: rms(x, 1) * z[0], [R]),
    "a gate on one example": (lambda x, w, b, z: rms(x[0, 0]) * w * b, [R, "scale"]),
    "two biases on one example": (lambda x, w, b, z: rms(x[0, 0]) + w + b, [R, "bias", "skip"]),
    "a broadcast after it": (lambda x, w, b, z: jnp.broadcast_to(rms(x[0]), z.shape) + z, [R]),
    "a cast to integers": (lambda x, w, b, z: rms(x).astype(int) + z.astype(int), [R]),
    "a second rounding": (
        lambda x, w, b, z: rms(x).astype("bfloat16").astype("float16") + z.astype("float16"),
        [R],
    ),
    "less precision": (lambda x, w, b, z: lax.reduce_precision(rms(x), 5, 2) + z, [R]),
    "a cast after a skip": (
        lambda x, w, b, z: jax.nn.relu((rms(x) + z).astype("float16")),
        [R, "skip"],
    ),
    "a difference": (lambda x, w, b, z: rms(x) - z, [R]),
    "itself as a skip": (lambda x, w, b, z: (y := rms(x).astype("float16")) + y, [R]),
    "a skip that broadcasts": (lambda x, w, b, z: rms(x[:1]) + z, [R]),
    "a constant skip": (lambda x, w, b, z: rms(x) + jnp.full(x.shape, 12582912.0), [R]),
    "a result before a relu": (lambda x, w, b, z: (y := rms(x), jax.nn.relu(y)), [R]),
    "another user before a relu": (lambda x, w, b, z: (jax.nn.relu(y := rms(x)), jnp.sin(y)), [R]),
    "a gate that is used too": (
        lambda x, w, b, z: ((y := rms(x)) * (s := lax.logistic(y)), s),
        [R],
    ),
    "a sum with its gate": (lambda x, w, b, z: (y := rms(x)) + lax.logistic(y), [R]),
    "a residual that broadcasts": (lambda x, w, b, z: rms(x + z[:1]), [R]),
    "a constant residual": (lambda x, w, b, z: rms(x + jnp.ones_like(x)), [R]),
    "a residual with channels first": (lambda x, w, b, z: rms(x + z, 1), [R]),
    "a residual under a mask": (
        lambda x, w, b, z: (t := x + z) * lax.rsqrt(mean(t * t, where=z > 0) + EPS),
        [R, "mask"],
    ),
    "a residual that is used early": (
        lambda x, w, b, z: (s := jnp.sin(t := x + z), rms(t) * jnp.cos(w), s),
        [R, "scale"],
    ),
    # Rules that are not a ReLU's
    "the rule of a relu on a sine": (
        lambda x, w, b, z: with_rule(jnp.sin, lambda f, y, t: (jax.nn.relu(y), gated(y, t)))(
            rms(x)
        ),
        [R],
    ),
    "a rule with another value": (
        lambda x, w, b, z: with_rule(floor, lambda f, y, t: (leaky(y) * 2, gated(y, t)))(rms(x)),
        [R],
    ),
    "a rule at another point": (
        lambda x, w, b, z: with_rule(floor, lambda f, y, t: (f(-y), gated(y, t)))(rms(x)),
        [R],
    ),
    "a rule with another bound": (
        lambda x, w, b, z: with_rule(floor, lambda f, y, t: (f(y), gated(y, t, 1)))(rms(x)),
        [R],
    ),
    "a rule with another slope": (
        lambda x, w, b, z: with_rule(floor, lambda f, y, t: (f(y), gated(y, 2 * t)))(rms(x)),
        [R],
    ),
    "a rule that raises": (lambda x, w, b, z: with_rule(floor, lambda *_: 1 / 0)(rms(x)), [R]),
    "a rule with a sine": (
        lambda x, w, b, z: with_rule(floor, lambda f, y, t: (jnp.sin(y), gated(y, t)))(rms(x)),
        [R],
    ),
    "a rule with two results": (
        lambda x, w, b, z: with_rule(
            lambda y: (floor(y), y), lambda f, y, t: ((jax.nn.relu(y), y), (gated(y, t), t))
        )(rms(x)),
        [R],
    ),
    # Our own layers
    "our layer, whose zero mean is used": (
        lambda x, w, b, z: (
            (pair := jaxnorm.fuse(lambda x: (over(s := ms(x), x), s))(x))[0] * w + pair[1].sum()
        ),
        [R],
    ),
    "a scale after our relu": (lambda x, w, b, z: own(x, activation="relu") * w, [R]),
    "a scale after our skip": (lambda x, w, b, z: own(x, skip=z) * w, [R]),
    "a skip after our relu": (lambda x, w, b, z: own(x, activation="relu") + z, [R]),
    "a skip after our skip": (lambda x, w, b, z: own(x, skip=z) + jnp.sin(z), [R]),
    "a silu after our relu": (lambda x, w, b, z: jax.nn.silu(own(x, activation="relu")), [R]),
    "a relu after our masked skip": (
        lambda x, w, b, z: jax.nn.relu(own(x, skip=z, mask=MASK)),
        [R],
    ),
    # Statistics that are used before the scale is made
    "a cheap scale": (lambda x, w, b, z: early(x, lambda: [1 + w]), [B, "scale"]),
    "a costly scale": (lambda x, w, b, z: early(x, lambda: [jnp.exp(w)]), [B]),
    "a scale with other users": (
        lambda x, w, b, z: early(x, lambda: [s := 1 + w, jnp.sin(s)]),
        [B],
    ),
    "a long scale": (lambda x, w, b, z: early(x, lambda: [repeat(lambda a: a + b, 20, w)]), [B]),
    "a scale from the variance": (lambda x, w, b, z: scaled_by_its_variance(x), [B]),
    "a scale that is an earlier norm": (lambda x, w, b, z: scaled_by_a_norm(x, w), [R], [B]),
    "a scale that is a norm": (lambda x, w, b, z: early(x, lambda: [standard(w)]), [L], [B]),
}


@pytest.mark.parametrize("name", LIMITED)
def test_it_takes_in_no_more(name):
    function, *expected = LIMITED[name]
    assert found(function, *ARGS) == expected


WITHOUT_GRADIENT = {"a rule that raises", "a scale beside a token"}


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", sorted(LIMITED.keys() - WITHOUT_GRADIENT))
def test_what_it_takes_in_is_the_same(name):
    assert_same_everywhere(LIMITED[name][0], *ARGS)


def test_a_statistic_keeps_its_type_on_shards():
    function = LIMITED["a statistic that is the same on all shards"][0]
    (call,) = (e for e in jax.make_jaxpr(jaxnorm.fuse(function))(*ARGS).eqns if "mesh" in e.params)
    assert "reduce_sum" in [equation.primitive.name for equation in call.params["jaxpr"].eqns]


def indices(layout):
    """Into the other array, for each element."""
    places = np.zeros((), int)
    for size, stride in layout:
        places = np.add.outer(places, np.arange(size) * stride)
    return places.ravel()


def test_layouts_are_composed_rightly_or_not_at_all():
    rng, fitting = random.Random(0), 0

    def transposed():
        shape = rng.choice([(6, 4), (4, 6), (2, 3, 4), (3, 8), (8, 3), (2, 12), (12, 2), (2, 6, 2)])
        return shape, layouts.along(shape, rng.sample(range(len(shape)), len(shape)))

    for _ in range(500):
        (shape, layout), (_, view) = transposed(), transposed()
        with suppress(layouts.Mismatch):
            composed = indices(layouts.compose(layout, view))
            np.testing.assert_array_equal(composed, indices(layout)[indices(view)])
            fitting += 1
        with suppress(layouts.Mismatch):
            assert math.prod(layouts.refined(shape, [view])) == 24
    assert 100 < fitting < 500
