"""Compares batch norm with batch renorm on small and on correlated batches.

This repeats the finding of Ioffe 2017 (arXiv 1702.03275) on a small scale, with an MLP on
Fashion-MNIST (Xiao, Rasul and Vollgraf 2017, arXiv 1708.07747). It uses jaxnorm's functions
and no modules: the running statistics are part of the state that `lax.scan` carries.
"""

import gzip
import itertools
import zlib
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from _flags import new_parser, positive_int
from jax import Array
from matplotlib.figure import Figure
from tqdm import tqdm

import jaxnorm

CLASSES, WIDTH, DEPTH = 10, 128, 3
EVALUATIONS = 20
LAYERS = ("batch norm", "batch renorm")


class Batching(NamedTuple):
    """How batches are drawn: from all examples, or from a few labels at a time."""

    size: int
    labels: int | None = None

    def __str__(self) -> str:
        if self.labels is None:
            return f"random batches of {self.size}"
        return f"{self.labels} labels of {self.size // self.labels} examples"


BATCHINGS = (Batching(32), Batching(4), Batching(16, labels=4), Batching(32, labels=2))


class Split(NamedTuple):
    images: Any
    labels: Any


class State(NamedTuple):
    params: Any
    stats: list[jaxnorm.RunningStats]
    optimizer: optax.OptState


def read_idx(folder: Path, name: str, rank: int) -> np.ndarray:
    """An array of bytes in the IDX format, from `name` or `name.gz`."""
    path = folder / name
    try:
        zipped = path.with_suffix(".gz")
        data = path.read_bytes() if path.exists() else gzip.decompress(zipped.read_bytes())
        if data[:4] != bytes([0, 0, 8, rank]):
            raise ValueError(f"it is not an IDX file of bytes with {rank} axes")
        shape = np.frombuffer(data, ">u4", count=rank, offset=4)
        return np.frombuffer(data, np.uint8, offset=4 + 4 * rank).reshape(shape)
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise ValueError(f"cannot read {path}[.gz]: {error}") from error


def load(folder: Path, split: str) -> Split:
    """One split, with its images pooled to 14 x 14 and flattened."""
    images = read_idx(folder, f"{split}-images-idx3-ubyte", rank=3)
    labels = read_idx(folder, f"{split}-labels-idx1-ubyte", rank=1)
    if images.shape != (len(labels), 28, 28) or set(labels) != set(range(CLASSES)):
        raise ValueError(f"the {split} files in {folder} are not 28 x 28 images of 10 classes")
    pooled = images.reshape(-1, 14, 2, 14, 2).mean((2, 4), dtype=np.float32) / 255
    return Split(jnp.asarray(pooled.reshape(len(labels), -1)), jnp.asarray(labels, jnp.int32))


def draw_batches(seed: int, batching: Batching, labels: np.ndarray, steps: int) -> np.ndarray:
    """The indices of each step's examples."""
    rng = np.random.default_rng(seed)
    if batching.labels is None:
        return rng.integers(len(labels), size=(steps, batching.size))
    chosen = rng.random((steps, CLASSES)).argsort()[:, : batching.labels]
    chosen = chosen.repeat(batching.size // batching.labels, axis=1)
    counts = np.bincount(labels)
    starts = counts.cumsum() - counts
    return labels.argsort(kind="stable")[starts[chosen] + rng.integers(counts[chosen])]


def adam(steps: int) -> optax.GradientTransformation:
    """The rate decays to 0, so that the running statistics can catch up with the weights."""
    return optax.adam(optax.cosine_decay_schedule(1e-3, steps))


@partial(jax.jit, static_argnames=("inputs", "steps"))
def initialize(seed: int, inputs: int, steps: int) -> State:
    sizes = list(itertools.pairwise([inputs, *[WIDTH] * DEPTH, CLASSES]))
    keys = jax.random.split(jax.random.key(seed), len(sizes))
    params = {
        "kernels": list(map(jax.nn.initializers.lecun_normal(), keys, sizes)),
        "norms": [(jnp.ones(WIDTH), jnp.zeros(WIDTH))] * DEPTH,
        "offset": jnp.zeros(CLASSES),
    }
    return State(params, [jaxnorm.init_stats(WIDTH)] * DEPTH, adam(steps).init(params))


def mlp(norm: Any, params: Any, stats: Any, x: Array) -> tuple[Array, Any]:
    """The logits and the new running statistics."""
    *hidden, last = params["kernels"]
    new_stats = []
    for kernel, (scale, bias), old in zip(hidden, params["norms"], stats, strict=True):
        x, new = norm(x @ kernel, scale, bias, old, activation="relu")
        new_stats.append(new)
    return x @ last + params["offset"], new_stats


@partial(jax.jit, static_argnames=("layer", "steps"))
def train(layer: str, steps: int, state: State, data: Split, batches: Array) -> State:
    """Takes one step for each row of `batches`, out of `steps` in all."""

    def loss(params: Any, stats: Any, batch: Array) -> tuple[Array, Any]:
        norm = partial(jaxnorm.batch_norm, training=True)
        if layer == "batch renorm":
            rmax, dmax = jaxnorm.renorm_schedule(
                stats[0].count, warmup_steps=300, rmax_step=1800, dmax_step=1800
            )
            norm = partial(jaxnorm.batch_renorm, training=True, rmax=rmax, dmax=dmax)
        logits, stats = mlp(norm, params, stats, data.images[batch])
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, data.labels[batch])
        return losses.mean(), stats

    def step(state: State, batch: Array) -> tuple[State, None]:
        grads, stats = jax.grad(loss, has_aux=True)(state.params, state.stats, batch)
        updates, optimizer = adam(steps).update(grads, state.optimizer)
        return State(optax.apply_updates(state.params, updates), stats, optimizer), None

    return jax.lax.scan(step, state, batches)[0]


@jax.jit
def accuracy(state: State, data: Split) -> Array:
    """In percent, with the running statistics. Both layers evaluate alike."""
    norm = partial(jaxnorm.batch_norm, training=False)
    logits, _ = mlp(norm, state.params, state.stats, data.images)
    return 100 * jnp.mean(logits.argmax(-1) == data.labels)


def compare(training: Split, test: Split, steps: int, seeds: int) -> np.ndarray:
    """Test accuracies, by batching, layer, seed and evaluation."""
    curves = np.zeros((len(BATCHINGS), len(LAYERS), seeds, EVALUATIONS))
    for b, n, seed in tqdm(list(np.ndindex(curves.shape[:3])), unit="run"):
        state = initialize(seed, training.images.shape[1], steps)
        batches = draw_batches(seed, BATCHINGS[b], np.asarray(training.labels), steps)
        for i, part in enumerate(np.split(batches, EVALUATIONS)):
            state = train(LAYERS[n], steps, state, training, part)
            curves[b, n, seed, i] = accuracy(state, test)
    return curves


def plot(curves: np.ndarray, steps: int) -> Figure:
    figure = Figure(figsize=(11, 3.3), dpi=110, layout="constrained")
    panels = figure.subplots(1, len(BATCHINGS), sharey=True)
    at = np.arange(1, EVALUATIONS + 1) * steps // EVALUATIONS
    for panel, batching, by_layer in zip(panels, BATCHINGS, curves, strict=True):
        for layer, color, runs in zip(LAYERS, ("#d55e00", "#0072b2"), by_layer, strict=True):
            panel.plot(at, runs.mean(0), color=color, label=layer)
            panel.fill_between(at, runs.min(0), runs.max(0), color=color, alpha=0.2, linewidth=0)
        panel.set(title=str(batching), xlabel="step", xlim=(0, steps), ylim=(0, 100))
        panel.locator_params(axis="x", nbins=3)
        panel.grid(alpha=0.3)
    panels[0].set_ylabel("Fashion-MNIST test accuracy (%)")
    panels[0].legend(loc="lower right")
    return figure


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument(
        "--data",
        type=Path,
        default="/usr/share/datasets/fashion-mnist",  # where Debian's package puts it
        help="the folder with Fashion-MNIST's four IDX files, gzipped or not",
    )
    parser.add_argument("--steps", type=positive_int, default=12_000, help="steps in each run")
    parser.add_argument("--seeds", type=positive_int, default=3, help="runs of each setting")
    parser.add_argument("--plot", type=Path, default="renorm.png", help="the PNG or SVG to write")
    args = parser.parse_args()
    if args.steps % EVALUATIONS:
        parser.error(f"--steps must be a multiple of {EVALUATIONS}, the number of evaluations")
    if args.plot.suffix not in (".png", ".svg") or not args.plot.parent.is_dir():
        parser.error(f"--plot is {args.plot}, but must be a .png or .svg in a folder that exists")
    try:
        training, test = load(args.data, "train"), load(args.data, "t10k")
    except ValueError as error:
        parser.error(f"{error}. Install Debian's dataset-fashion-mnist, or pass --data FOLDER.")

    curves = compare(training, test, args.steps, args.seeds)
    print(f"test accuracy after {args.steps} steps: mean (lowest to highest) of {args.seeds} seeds")
    for batching, by_layer in zip(BATCHINGS, curves[..., -1], strict=True):
        cells = [
            f"{layer} {runs.mean():.1f}% ({runs.min():.1f} to {runs.max():.1f})"
            for layer, runs in zip(LAYERS, by_layer, strict=True)
        ]
        print(f"{batching!s:<24}", *cells, sep="   ")
    plot(curves, args.steps).savefig(args.plot)
    print(f"wrote {args.plot}")


if __name__ == "__main__":
    main()
