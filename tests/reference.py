"""The layers and their gradients in float64 NumPy, straight from the textbook."""

import numpy as np


def wide(array):
    return np.asarray(array).astype(np.float64)


def activate(z, activation):
    """The activation and its derivative."""
    if activation == "relu":
        return np.maximum(z, 0), z > 0
    if activation == "silu":
        gate = (1 + np.tanh(z / 2)) / 2
        return z * gate, gate + z * gate * (1 - gate)
    return z, 1


def normalize(x, scale, bias, dy, reduced, features, epsilon, center=True, activation=None):
    """`y`, `dx`, `dscale` and `dbias`."""
    x, dy = wide(x), wide(dy)
    others = tuple(axis for axis in range(x.ndim) if axis not in features)
    scale, bias = (np.expand_dims(wide(p), others) for p in (scale, bias))

    def mean(values):
        return values.mean(tuple(reduced), keepdims=True)

    d = x - mean(x) * center
    rstd = (mean(d * d) + epsilon) ** -0.5
    y, slope = activate(d * rstd * scale + bias, activation)
    dz = dy * slope
    dd = dz * scale * rstd - d * rstd**3 * mean(dz * scale * d)
    return y, dd - mean(dd) * center, (dz * d * rstd).sum(others), dz.sum(others)


def group_norm(x, scale, bias, dy, groups, axis, epsilon, activation=None):
    axis %= x.ndim
    split = (*x.shape[:axis], groups, x.shape[axis] // groups, *x.shape[axis + 1 :])
    reduced = [a for a in range(1, len(split)) if a != axis]
    params = (wide(p).reshape(groups, -1) for p in (scale, bias))
    arrays = (wide(x).reshape(split), *params, wide(dy).reshape(split))
    y, dx, dscale, dbias = normalize(*arrays, reduced, (axis, axis + 1), epsilon, True, activation)
    return y.reshape(x.shape), dx.reshape(x.shape), dscale.ravel(), dbias.ravel()


def local_response_norm(x, dy, size, k, alpha, beta, axis):
    """`y` and `dx`, with the window as a band matrix."""
    x, dy = (np.moveaxis(wide(a), axis, -1) for a in (x, dy))
    channels = np.arange(x.shape[-1])
    distance = channels[:, None] - channels
    band = ((-size[0] <= distance) & (distance <= size[1])).astype(float)
    u = k + alpha * (x * x) @ band
    dx = dy * u**-beta - 2 * alpha * beta * x * ((dy * x * u ** (-beta - 1)) @ band.T)
    return tuple(np.moveaxis(a, -1, axis) for a in (x * u**-beta, dx))


def divisor_and_steepness(var, epsilon, rule):
    """The second is the derivative of the squared divisor by the variance, or 0 if it has none."""
    deviation = np.sqrt(var)
    if rule == "inside":
        return np.sqrt(var + epsilon), 1
    if rule == "max":
        return np.maximum(deviation, epsilon), deviation > epsilon
    return deviation + epsilon, (deviation + epsilon) / np.where(var > 0, deviation, np.inf)


def operation(
    spec, x, residual=0, scale=1, bias=0, skip=0, mask=True, dy=0, dtotal=0, **statistics
):
    """Every result of the backends' operations. Statistics that are not given are those of `x`."""
    scale, bias, skip, dy, dtotal = map(wide, (scale, bias, skip, dy, dtotal))
    total = wide((wide(x) + wide(residual)).astype(x.dtype))
    mask = np.broadcast_to(mask, x.shape)
    is_exact = spec.policy in ("exact", "floored")
    kept = mask | (np.abs(total) < 1e19) | is_exact
    if spec.policy == "layer":
        skip = np.where(mask | (np.abs(skip) < 1e19), skip, 0)
    x, count = np.where(kept, total, 0), mask.sum(spec.reduced, keepdims=True)
    others = tuple(axis for axis in range(x.ndim) if axis not in spec.features)

    def average(name, values):
        own = values.sum(spec.reduced, keepdims=True) / np.maximum(count, 1)
        return wide(statistics.get(name, own))

    mean = average("mean", np.where(mask, x, 0)) * spec.center
    var = average("var", np.where(mask, (x - mean) ** 2, 0))
    if "var" not in statistics:
        var = np.where(count > 0, var, {"exact": np.nan, "floored": 0}.get(spec.policy, 1))
        mean = mean + var * 0 if spec.center else mean
    divisor, steepness = divisor_and_steepness(var, spec.epsilon, spec.epsilon_rule)
    rstd = 1 / divisor
    h = (x - mean) * rstd
    y, slope = activate(h * scale + bias + skip, spec.activation)
    if spec.activation == "relu" and spec.policy == "layer":
        slope = slope + y * 0
    dz = np.broadcast_to(dy * slope, x.shape)
    g = dz * scale
    through_variance = h * np.where(steepness != 0, average("mean_gh", g * h) * steepness, 0)
    through_statistics = through_variance + (average("mean_g", g) if spec.center else 0)
    return dict(
        y=y,
        mean=mean,
        var=var,
        total=total,
        sum_g=g.sum(spec.reduced, keepdims=True),
        sum_gh=(g * h).sum(spec.reduced, keepdims=True),
        dx=np.where(kept, rstd * (g - np.where(mask, through_statistics, 0)), 0) + dtotal,
        dscale=(dz * h).sum(others, keepdims=True),
        dbias=dz.sum(others, keepdims=True),
        dskip=dz,
    )
