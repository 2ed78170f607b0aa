"""The layers and their gradients in float64 NumPy. It shares no code with any backend.

Each function takes `dy` and the inputs, and returns `y` and a gradient for each input.
"""

from collections.abc import Sequence

import numpy as np

Results = list[np.ndarray]


def standardize(
    dy: np.ndarray,
    x: np.ndarray,
    scale: np.ndarray,
    bias: np.ndarray,
    *,
    axes: Sequence[int],
    epsilon: float,
    center: bool = True,
    groups: int = 1,
    silu: bool = False,
) -> Results:
    """With channels last. They are cut into `groups` if the last axis is among the `axes`."""

    def mean(values: np.ndarray) -> np.ndarray:
        split = values.reshape(*x.shape[:-1], groups, -1)
        means = split.mean(tuple(axes), keepdims=True)
        return np.broadcast_to(means, split.shape).reshape(x.shape)

    d = x - mean(x) * center
    rstd = (mean(d * d) + epsilon) ** -0.5
    y, dz = d * rstd * scale + bias, dy
    if silu:
        gate = 1 / (1 + np.exp(-y))
        y, dz = y * gate, dy * gate * (1 + y * (1 - gate))
    dd = dz * scale * rstd - d * rstd**3 * mean(dz * scale * d)
    rows = tuple(range(x.ndim - 1))
    return [y, dd - mean(dd) * center, (dz * d * rstd).sum(rows), dz.sum(rows)]


def renorm(dy: np.ndarray, x: np.ndarray, scale: np.ndarray, bias: np.ndarray) -> Results:
    """With fresh running statistics, `rmax=3` and `dmax=5`, for a matrix."""
    r = np.clip(np.sqrt((x.var(0) + 1e-5) / (1 + 1e-5)), 1 / 3, 3)
    d = np.clip(x.mean(0) / np.sqrt(1 + 1e-5), -5, 5)
    y, dx, dscale, dbias = standardize(dy, x, scale * r, bias + scale * d, axes=[0], epsilon=1e-5)
    return [y, dx, dscale * r + dbias * d, dbias]


def evaluated(dy: np.ndarray, x: np.ndarray, scale: np.ndarray, bias: np.ndarray) -> Results:
    """Batch norm in evaluation, after one step on `x` with a momentum of 0.25."""
    rows = tuple(range(x.ndim - 1))
    rstd = (0.25 + 0.75 * x.var(rows) + 1e-5) ** -0.5
    h = (x - 0.75 * x.mean(rows)) * rstd
    return [h * scale + bias, dy * scale * rstd, (dy * h).sum(rows), dy.sum(rows)]


def by_length(dy: np.ndarray, x: np.ndarray, *, axis: int) -> Results:
    length = np.sqrt((x * x).sum(axis, keepdims=True) + 1e-12)
    y = x / length
    return [y, (dy - y * (dy * y).sum(axis, keepdims=True)) / length]


def local_response(dy: np.ndarray, x: np.ndarray) -> Results:
    """With a window of 5, `k=2`, `alpha=0.1` and `beta=0.75`."""
    channels = np.arange(x.shape[-1])
    window = np.abs(channels[:, None] - channels) <= 2
    u = 2 + 0.1 * (x * x) @ window
    y = x * u**-0.75
    return [y, dy * u**-0.75 - 0.15 * x * ((dy * y / u) @ window)]


def spectral(dy: np.ndarray, x: np.ndarray) -> Results:
    """After one step of power iteration from a vector of ones."""
    v = x.sum(1) / np.linalg.norm(x.sum(1))
    sigma = np.linalg.norm(v @ x)
    return [x / sigma, dy / sigma - np.outer(v, v @ x) * np.sum(dy * x) / sigma**3]


def running(dy: np.ndarray, x: np.ndarray) -> Results:
    """Standardized by its own moments, which carry no gradient."""
    deviation = np.sqrt(x.var(0) + 1e-8)
    return [(x - x.mean(0)) / deviation, dy / deviation]
