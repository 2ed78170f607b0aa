"""Where each element of one array lies in another, whatever the shapes of the two.

A layout writes an array's flat index in digits, the most significant first. Each digit has a size,
and a stride: how far one step of it moves in the other array. A stride of 0 is a broadcast. So a
reshape changes no layout, and two layouts are equal exactly if they pick the same elements.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from functools import lru_cache

import jax.numpy as jnp
from jax import Array

from jaxnorm._backends.spec import Shape
from jaxnorm._fuse.sizes import Symbols

Layout = tuple[tuple[int, int], ...]
_MISFIT = "its reshapes cut the axes in ways that do not fit together"


class Mismatch(Exception):
    """The code is no norm, or cannot be proved one. The message says why."""


def merged(digits: Iterable[tuple[int, int]]) -> Layout:
    """The layout with the fewest digits."""
    result: list[tuple[int, int]] = []
    for size, stride in digits:
        if result and result[-1][1] == size * stride:
            result[-1] = (result[-1][0] * size, stride)
        elif size != 1:
            result.append((size, stride))
    return tuple(result)


def whole(size: int) -> Layout:
    return merged([(size, 1)])


def along(shape: Shape, axes: Iterable[int]) -> Layout:
    """Of the array that has these axes of `shape`, in this order, and index 0 on the others."""
    return merged((shape[axis], math.prod(shape[axis + 1 :])) for axis in axes)


def broadcast(shape: Shape, target: Shape, axes: Sequence[int]) -> Layout:
    """Of an array of `shape` whose axes become these `axes` of `target`."""
    strides = {a: math.prod(shape[i + 1 :]) for i, a in enumerate(axes) if shape[i] != 1}
    return merged((size, strides.get(axis, 0)) for axis, size in enumerate(target))


@lru_cache(maxsize=4096)
def span(layout: Layout) -> int:
    """How many different elements it picks."""
    return math.prod(size for size, stride in layout if stride)


@lru_cache(maxsize=4096)
def compose(layout: Layout, view: Layout) -> Layout:
    """`layout`, as seen from an array that is a `view` of the one that it describes."""
    digits = []
    for size, stride in view:
        if not stride:
            digits.append((size, 0))
            continue
        high = math.prod(n for n, _ in layout)
        for n, step in layout:
            low = high // n
            start, end = max(low, stride), min(high, stride * size)
            if start < end:
                cuts = sorted({low, high, stride, stride * size})
                if any(multiple % part for part, multiple in itertools.pairwise(cuts)):
                    raise Mismatch(_MISFIT)
                digits.append((end // start, step * (start // low)))
            high = low
    return merged(digits)


def inverse(layout: Layout, size: int) -> Layout:
    """Leads back from the array of this `size`. What `layout` does not reach is a broadcast."""
    sizes, digits = tuple(n for n, _ in layout), []
    places = [(stride, n, math.prod(sizes[i + 1 :])) for i, (n, stride) in enumerate(layout)]
    for stride, n, place in sorted((p for p in places if p[0]), reverse=True):
        digits += [(size // (n * stride), 0), (n, place)]
        size = stride
    return merged([*digits, (size, 0)])


def refined(shape: Shape, layouts: Iterable[Layout]) -> Shape:
    """`shape`, with its axes split so that each lies within one digit of every layout."""
    cuts = {math.prod(n for n, _ in layout[i:]) for layout in layouts for i in range(len(layout))}
    sizes = []
    for axis, size in enumerate(shape):
        low = math.prod(shape[axis + 1 :])
        high = low * size
        for cut in [*sorted((cut for cut in cuts if low < cut < high), reverse=True), low]:
            if high % cut:
                raise Mismatch(_MISFIT)
            sizes.append(high // cut)
            high = cut
    return tuple(sizes)


def varying_axes(layout: Layout, shape: Shape) -> set[int]:
    return {axis for axis in range(len(shape)) if span(compose(layout, along(shape, [axis]))) > 1}


def arrange(array: Array, layout: Layout, shape: Shape, symbols: Symbols) -> Array:
    """The array of `shape` that `layout` describes. It must pick every element of `array`."""

    def real(sizes: Iterable[int]) -> list[int]:
        return [symbols.real(n) for n in sizes]

    if layout == whole(math.prod(shape)):
        return array.reshape(real(shape))
    moving = [digit for digit in layout if digit[1]]
    stored = sorted(moving, key=lambda digit: -digit[1])
    array = array.reshape(real(n for n, _ in stored)).transpose([stored.index(d) for d in moving])
    array = array.reshape(real(n if stride else 1 for n, stride in layout))
    return jnp.broadcast_to(array, real(n for n, _ in layout)).reshape(real(shape))


def arrange_compactly(array: Array, layout: Layout, shape: Shape, symbols: Symbols) -> Array:
    """`arrange`, but with size 1 on the axes of the refined `shape` that are broadcast."""
    axes = varying_axes(layout, shape)
    compact = tuple(n if axis in axes else 1 for axis, n in enumerate(shape))
    return arrange(array, compose(layout, along(shape, sorted(axes))), compact, symbols)
