"""Writes norms in random spellings, shapes and axes, and spoils one step of some.

Run it alone for many programs: python tests/fuse/random_programs.py FIRST_SEED COUNT
"""

import math
import random
import sys
import warnings
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxnorm


class Writer:
    """Each `step` is a place that can be spoiled. The same seed writes the same program again."""

    def __init__(self, seed, spoiled=None):
        self.random, self.spoiling = random.Random(seed), random.Random(seed + 1)
        self.spoiled, self.steps = spoiled, 0
        pick = self.pick
        rank = pick(1, 2, 2, 3, 3, 4)
        self.shape = (
            [pick(2, 3, 4)] * rank if pick(0, 1) else [pick(1, 2, 3, 4, 6) for _ in range(rank)]
        )
        self.shape[self.random.randrange(rank)] = self.shape[0] if self.shape[0] > 1 else 4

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
            lambda v: lax.reduce_precision(v, 8, 7),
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

    def square(self, v):
        return self.step(
            self.pick(jnp.square, lambda v: v * v, lambda v: v**2, lambda v: jnp.abs(v) ** 2.0)(v)
        )

    def mean(self, v, axes, mask):
        count = math.prod(v.shape[axis] for axis in axes)
        if mask is not None:
            if self.pick(0, 1):
                return self.step(v.mean(axes, keepdims=True, where=mask))
            full = jnp.broadcast_to(mask, v.shape).astype(v.dtype)
            count = self.step(full.sum(axes, keepdims=True))
            return self.step(self.step(v * full).sum(axes, keepdims=True) / count)
        ways = [
            lambda: v.mean(axes, keepdims=True),
            lambda: jnp.expand_dims(self.step(v.mean(axes)), axes),
            lambda: self.step(v.sum(axes, keepdims=True)) / count,
            lambda: self.step(v * (1 / count)).sum(axes, keepdims=True),
            lambda: self.step(v.mean(axes[:1], keepdims=True)).mean(axes[1:], keepdims=True),
        ]
        return self.step(self.pick(*ways)())

    def statistics(self, x, axes, mask):
        if self.pick(0, 0, 1):
            return None, self.mean(self.square(self.step(x)), axes, mask)
        mean = self.mean(self.step(x), axes, mask)
        way = self.pick("two passes", "var", "fast", "clipped")
        if way == "two passes":
            return mean, self.mean(self.square(self.step(x - self.step(mean))), axes, mask)
        if way == "var":
            return mean, self.step(self.step(x).var(axes, keepdims=True, where=mask))
        var = self.step(self.mean(self.square(x), axes, mask) - self.square(self.step(mean)))
        return mean, self.step(jnp.maximum(0, var)) if way == "clipped" else var

    def parameter(self, array, axes):
        return self.step(array[tuple(slice(None if a in axes else 1) for a in range(array.ndim))])

    def __call__(self, x, z, w, b):
        pick, step, extras = self.pick, self.step, []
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
                mask = self.parameter(lax.stop_gradient(z), self.some_axes(x.ndim)) > -1
                mask |= jnp.any(~jnp.any(mask, axes, keepdims=True))
            mean, var = self.statistics(x, axes, mask)
        extras += pick([], [], [var], [mean, step(var)])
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
        y = y if scale is None else step(y * scale)
        y = y if bias is None else step(y + bias)
        y = step(y + z) if pick(0, 0, 1) else y
        return pick(lambda y: y, jax.nn.silu, lambda y: jax.nn.relu(y + 0.125))(y), extras


def with_gradients(function, args):
    def loss(args):
        leaves = jax.tree.leaves(function(*args))
        return sum(a.ravel() @ jnp.cos(jnp.arange(a.size) + 0.5) for a in leaves), leaves

    return jax.tree.leaves(jax.grad(loss, has_aux=True)(args))


def outcome(seed):
    """What became of one program, as ("whole" or "spoiled", "fused", "kept", "invalid" or "wrong").

    Even seeds write a norm, and each odd one spoils the norm before it. It needs 64-bit mode, in
    which no fault can hide behind rounding.
    """
    first = Writer(seed - seed % 2)
    args = list(np.random.default_rng(seed).normal(0.3, 1, (4, *first.shape)))
    kind, spoiled = ("spoiled", 0) if seed % 2 else ("whole", None)
    if seed % 2:
        jax.eval_shape(first, *args)
        spoiled = random.Random(seed).randrange(first.steps)

    def function(*args):
        return Writer(seed - seed % 2, spoiled)(*args)

    try:
        jax.eval_shape(function, *args)
    except (TypeError, ValueError, IndexError):  # the spoiled step has a shape that does not fit
        return kind, "invalid"
    if not any(row.status == "fused" for row in jaxnorm.audit(function, *args).rows):
        with warnings.catch_warnings(action="ignore"):
            programs = [jax.make_jaxpr(f)(*args) for f in (jaxnorm.fuse(function), function)]
        return kind, "kept" if str(programs[0]) == str(programs[1]) else "wrong"
    both = jax.jit(
        lambda args: [with_gradients(f, args) for f in (jaxnorm.fuse(function), function)]
    )
    pairs = zip(*both(args), strict=True)
    is_right = all(
        a.shape == b.shape and np.allclose(a, b, 1e-9, 1e-9, equal_nan=True) for a, b in pairs
    )
    return kind, "fused" if is_right else "wrong"


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    start, count = map(int, sys.argv[1:])
    counts = Counter()
    for seed in range(start, start + count):
        counts[result := outcome(seed)] += 1
        if result[1] == "wrong":
            print("wrong:", seed, flush=True)
        if seed % 200 == 0:
            jax.clear_caches()
    print(dict(counts))
