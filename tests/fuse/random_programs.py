"""Writes norms in random spellings, shapes and axes, and spoils one step of some.

For many programs: PYTHONPATH=tests python tests/fuse/random_programs.py FIRST_SEED COUNT
"""

import math
import random
import sys
import warnings
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
from jax import P, lax
from jax.ad_checkpoint import checkpoint_name
from patch_checks import checking_patches

import jaxnorm


class Writer:
    """Each `step` is a place that can be spoiled. The same seed writes the same program again."""

    def __init__(self, seed, spoiled=None):
        self.random, self.spoiling = random.Random(seed), random.Random(seed + 1)
        self.spoiled, self.steps = spoiled, 0
        pick = self.pick
        self.dtype = pick("float32", "float32", "bfloat16", "float64")
        self.is_rounded = self.dtype == "bfloat16"
        self.shards = pick(None, None, None, "apart", "together")  # under `shard_map`
        self.xla_may_hide_nan = False  # by turning a product with a mask into a `where`
        self.floors_count = pick(0, 1)
        rank = pick(1, 2, 2, 3, 3, 4)
        self.shape = (
            [pick(2, 3, 4)] * rank if pick(0, 1) else [pick(1, 2, 3, 4, 6) for _ in range(rank)]
        )
        self.shape[self.random.randrange(rank)] = self.shape[0] if self.shape[0] > 1 else 4
        if pick(0, 1):  # enough for whole vectors and a part of one
            self.shape[self.random.randrange(rank)] = pick(16, 20, 36)

    def pick(self, *options):
        return self.random.choice(options)

    def some_axes(self, rank):
        return tuple(sorted(self.random.sample(range(rank), self.random.randint(1, rank))))

    def step(self, value):
        self.steps += 1
        if self.steps - 1 != self.spoiled:
            return value
        axis = self.spoiling.randrange(max(value.ndim, 1))
        faults = [
            lax.stop_gradient,
            jnp.negative,
            jnp.abs,
            lambda v: v * 1.001,
            lambda v: v + 0.01,
            lambda v: v * v,
            lambda v: jnp.maximum(v, 0),
            lambda v: jnp.maximum(v, 0.7),
            lambda v: jnp.minimum(v, 0.7),
            lambda v: jnp.where(v > 0, v, 0),
            self.rounded,
            lambda v: v * 0,
            lambda v: checkpoint_name(v, "name"),
        ]
        if value.ndim:
            order = self.spoiling.sample(range(value.ndim), value.ndim)
            faults += [
                lambda v: jnp.flip(v, axis),
                lambda v: jnp.broadcast_to(v.mean(axis, keepdims=True), v.shape),
                lambda v: v.mean(axis, keepdims=True),
                lambda v: lax.slice_in_dim(v, 0, 1, axis=axis),
                *[lambda v: v.transpose(order)] * 4,
                *[lambda v: v.transpose(order).reshape(v.shape)] * 3,
                *[lambda v: v.reshape([v.shape[i] for i in order])] * 2,
            ]
        return self.spoiling.choice(faults)(value)

    def rounded(self, value):
        self.is_rounded = True
        return lax.reduce_precision(value, 8, 7)

    def unrelated(self, extras, value):
        """Code that is no part of a norm, but stands among its steps."""
        ways = [
            lambda: [jnp.sin(value)],
            lambda: [(jnp.int32(1103515245) * k).astype(value.dtype) * 1e-9 for k in (3, 5)],
            lambda: [value.astype("float32") * k for k in (1, 2)],
            lambda: [jnp.where(value > 0, 2 * value, value), jax.jit(jnp.cumsum)(value)],
            lambda: [jnp.cos(value)][:0],  # it is never read
        ]
        extras += self.pick(*ways, *[list] * 5)()

    def across(self, v):
        return lax.psum(v, "i") if self.shards == "together" else v

    def square(self, v):
        return self.step(
            self.pick(jnp.square, lambda v: v * v, lambda v: v**2, lambda v: jnp.abs(v) ** 2.0)(v)
        )

    def mean(self, v, axes, mask):
        count = math.prod(v.shape[axis] for axis in axes)
        if mask is not None:
            if self.pick(0, 1) and self.shards != "together":
                return self.step(v.mean(axes, keepdims=True, where=mask))
            full = jnp.broadcast_to(mask, v.shape).astype(v.dtype)
            count = self.step(self.across(full.sum(axes, keepdims=True)))
            count = jnp.maximum(count, 1) if self.floors_count else count
            is_product = self.pick(0, 1)
            self.xla_may_hide_nan |= is_product and mask.size == v.size
            masked = v * full if is_product else jnp.where(mask, v, 0)
            return self.step(self.across(self.step(masked).sum(axes, keepdims=True)) / count)
        ways = [
            lambda: v.mean(axes, keepdims=True),
            lambda: jnp.expand_dims(self.step(v.mean(axes)), axes),
            lambda: self.step(v.sum(axes, keepdims=True)) / count,
            lambda: self.step(v * (1 / count)).sum(axes, keepdims=True),
            lambda: self.step(v.mean(axes[:1], keepdims=True)).mean(axes[1:], keepdims=True),
        ]
        mean = self.step(self.pick(*ways)())
        return lax.pmean(mean, "i") if self.shards == "together" else mean

    def statistics(self, x, axes, mask):
        if self.pick(0, 0, 1):
            return None, self.mean(self.square(self.step(x)), axes, mask)
        mean = self.mean(self.step(x), axes, mask)
        way = self.pick("two passes", "var", "fast", "clipped")
        if way == "two passes" or (way == "var" and self.shards == "together"):
            return mean, self.mean(self.square(self.step(x - self.step(mean))), axes, mask)
        if way == "var":
            return mean, self.step(self.step(x).var(axes, keepdims=True, where=mask))
        var = self.step(self.mean(self.square(x), axes, mask) - self.square(self.step(mean)))
        return mean, self.step(jnp.maximum(0, var)) if way == "clipped" else var

    def parameter(self, array, axes):
        return self.step(array[tuple(slice(None if a in axes else 1) for a in range(array.ndim))])

    def __call__(self, *args):
        if not self.shards:
            return self.norm(*args)

        def on_a_shard(*args):
            return [a[None] for a in jax.tree.leaves(self.norm(*(a[0] for a in args)))]

        mesh = jax.make_mesh((2,), ("i",), (jax.sharding.AxisType.Auto,), devices=jax.devices()[:2])
        return jax.shard_map(on_a_shard, mesh=mesh, in_specs=P("i"), out_specs=P("i"))(*args)

    def norm(self, x, z, w, b):
        pick, step, extras = self.pick, self.step, []
        self.unrelated(extras, w)
        if pick(0, 0, 1):
            x = step(x + z)
            extras += pick([], [x])
        shape, axes, mask = x.shape, self.some_axes(x.ndim), None
        channel = pick(*range(x.ndim))
        if shape[channel] in (4, 6) and pick(0, 1):  # in groups, whose statistics are repeated
            width = shape[channel] // 2
            split = x.reshape(*shape[:channel], 2, width, *shape[channel + 1 :])
            axes = tuple(sorted({channel + 1, *(a + (a >= channel) for a in axes)}))
            mean, var = jax.tree.map(
                lambda s: step(jnp.repeat(s.squeeze(channel + 1), width, channel)),
                self.statistics(split, axes, None),
            )
        else:
            if pick(0, 0, 1):
                mask = self.parameter(lax.stop_gradient(z), self.some_axes(x.ndim)) > pick(-1, 0.3)
            mean, var = self.statistics(x, axes, mask)
        extras += pick([], [], [var], [mean, step(var)])
        self.unrelated(extras, pick(var, z))
        total = step(step(var) + pick(0.1, 0.5))
        inverse = pick(lax.rsqrt, lambda t: t**-0.5, lambda t: 1 / step(jnp.sqrt(t)), None)
        features = self.some_axes(x.ndim)
        scale, bias = (pick(None, *[self.parameter(p, pick(features, axes))] * 2) for p in (w, b))
        scale = 1 + scale if scale is not None and pick(0, 1) else scale
        centred = step(x) if mean is None else step(step(x) - step(mean))
        if inverse is None:
            y = step(centred / step(jnp.sqrt(total)))
        elif scale is not None and mean is not None and pick(0, 1):
            gain, scale = step(step(inverse(total)) * scale), None
            y = step(step(x * gain) - step(mean * gain))
        elif scale is not None and pick(0, 1):
            y, scale = step(step(centred * scale) * step(inverse(total))), None
        else:
            y = step(centred * step(inverse(total)))
        extras += pick([], [], [], [], [y])
        self.unrelated(extras, b)
        y = y if scale is None else step(y * scale)
        y = y if bias is None else step(y + bias)
        y = step(y + z) if pick(0, 0, 1) else y
        return pick(lambda y: y, jax.nn.silu, lambda y: jax.nn.relu(y + 0.125))(y), extras


def compared(functions, args):
    """The values and the gradients of each function, for the same cotangents."""
    values, pullbacks = zip(*(jax.vjp(f, *args) for f in functions), strict=True)
    leaves = [jax.tree.leaves(v) for v in values]
    cotangents = []
    for first, *others in zip(*leaves, strict=True):
        weights = jnp.cos(jnp.arange(first.size) + 0.5).reshape(first.shape)
        for other in others:  # rounding can move a value across the kink of a ReLU
            weights = jnp.where((first == 0) == (other == 0), weights, 0)
        cotangents.append(weights)
    # XLA could otherwise compute them once for each pullback, and round them differently.
    cotangents, results = lax.optimization_barrier(cotangents), []
    for value, own, pullback in zip(values, leaves, pullbacks, strict=True):
        typed = [c.astype(a.dtype) for c, a in zip(cotangents, own, strict=True)]
        results.append((own, pullback(jax.tree.unflatten(jax.tree.structure(value), typed))))
    return results


def distance(got, want):
    is_finite = np.isfinite(got) & np.isfinite(want)
    return np.abs(got - want)[is_finite].max(initial=0) / np.abs(want[is_finite]).max(initial=1)


def assert_agree(results, tolerance, special, checks_gradients):
    """The results are ours, the original's, and those of the original in at least float32."""
    (values, grads), (own_values, own_grads), (exact_values, exact_grads) = (
        jax.tree.map(lambda a: np.asarray(a, np.float64), result) for result in results
    )
    for got, own, exact in zip(values, own_values, exact_values, strict=True):
        differs = ~(np.isfinite(got) & np.isfinite(own)) & (got != own)
        differs &= ~(np.isnan(got) & np.isnan(own))
        if special and math.isinf(special):  # `check_patch` knows which of these are allowed
            differs &= np.isfinite(got)
        assert not differs.any(), f"given {special}: {got[differs]} should be {own[differs]}"
        assert distance(got, exact) <= tolerance + 2 * distance(own, exact), f"given {special}"
    if checks_gradients and not (special and math.isinf(special)):
        for got, own, exact in zip(grads, own_grads, exact_grads, strict=True):
            assert np.isfinite(got[np.isfinite(own)]).all(), f"a NaN gradient, given {special}"
            assert distance(got, exact) <= tolerance + 2 * distance(own, exact), "a gradient"


def outcome(seed):
    """What became of one program, as ("whole" or "spoiled", "fused", "kept" or "invalid").

    Even seeds write a norm, and each odd one spoils the norm before it. It raises for a difference.
    """
    first, rng = Writer(seed - seed % 2), np.random.default_rng(seed)
    shape = (4, *[2] * bool(first.shards), *first.shape)
    with jax.enable_x64(first.dtype == "float64"), jaxnorm.use_backend("cpu", fallback=True):
        args = rng.normal(0.3, 1, shape).astype(jnp.dtype(first.dtype))
        kind, spoiled, writers = "spoiled" if seed % 2 else "whole", None, []
        if seed % 2:
            jax.eval_shape(first, *args)
            spoiled = random.Random(seed).randrange(first.steps)

        def function(*args):
            writers.append(Writer(seed - seed % 2, spoiled))
            return writers[-1](*args)

        def widened(*args):
            return function(*(a.astype("float32") for a in args))

        try:
            jax.eval_shape(function, *args)
        except (TypeError, ValueError, IndexError):  # a spoiled step has a shape that does not fit
            assert spoiled is not None
            return kind, "invalid"
        if not any(row.status == "fused" for row in jaxnorm.audit(function, *args).rows):
            with warnings.catch_warnings(action="ignore"):
                programs = [jax.make_jaxpr(f)(*args) for f in (jaxnorm.fuse(function), function)]
            assert str(programs[0]) == str(programs[1])
            return kind, "kept"
        functions = [jaxnorm.fuse(function), function, *[widened] * (first.dtype == "bfloat16")]
        options = {"xla_disable_hlo_passes": "algsimp"} if writers[0].xla_may_hide_nan else {}
        run = jax.jit(lambda args: compared(functions, list(args)), compiler_options=options)
        is_rounded = writers[0].is_rounded
        tolerance = 5e-2 if is_rounded else {"float32": 2e-4, "float64": 1e-9}[first.dtype]
        for special in (None, np.nan, np.nan, np.inf, -np.inf):
            data = args.copy()
            if special:
                # The manual excepts an infinite scale.
                data[rng.choice([0, 1, 3] if math.isinf(special) else 4)].flat[
                    rng.integers(data[0].size)
                ] = special
            results = run(data)
            # A spoiled step may be a kink of its own, which rounding can cross.
            checks_gradients = not (is_rounded and seed % 2)
            with np.errstate(all="ignore"):
                assert_agree([*results, results[1]][:3], tolerance, special, checks_gradients)
        return kind, "fused"


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 2)
    start, count = map(int, sys.argv[1:])
    counts = Counter()
    for seed in range(start, start + count):
        try:
            with checking_patches():
                result = outcome(seed)
        except Exception as error:
            result = "wrong"
            print(f"wrong: {seed}: {error!r:.400}", flush=True)
        counts[result] += 1
        if seed % 100 == 99:
            jax.clear_caches()
            print(seed, dict(counts), flush=True)
    sys.exit(counts["wrong"] > 0)
