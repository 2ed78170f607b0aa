"""Trains a small CNN with jaxnorm's layers on scikit-learn's digits. Needs no download."""

import argparse
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from _digits import Digits, load_digits
from _flags import new_parser, non_negative_int, positive_int
from flax import linen as nn
from flax import serialization
from flax.training import train_state
from jax import Array
from tqdm import trange

import jaxnorm
from jaxnorm.linen import BatchNorm, BatchRenorm, LayerNorm, LocalResponseNorm

NORMS = ("batch", "lrn", "renorm", "layer")
BATCH_SIZE = 64


class CNN(nn.Module):
    """Four hidden layers, with the norm that `norms` names after each."""

    norms: tuple[str, ...]

    @nn.compact
    def __call__(self, x: Array, *, training: bool) -> Array:
        x = self.activate(nn.Conv(16, (3, 3))(x), self.norms[0], training)
        x = self.activate(nn.Conv(32, (3, 3), strides=2)(x), self.norms[1], training)
        x = self.activate(nn.Conv(32, (3, 3))(x), self.norms[2], training)
        x = self.activate(nn.Dense(128)(x.reshape(len(x), -1)), self.norms[3], training)
        return nn.Dense(10)(x)

    @nn.nowrap
    def activate(self, x: Array, norm: str, training: bool) -> Array:
        if norm == "batch":
            layer = BatchNorm(use_running_average=not training, momentum=0.9)
        elif norm == "renorm":
            # The paper's schedule takes 40,000 steps, far longer than this training.
            layer = BatchRenorm(
                use_running_average=not training,
                momentum=0.9,
                rmax=optax.linear_schedule(1.0, 3.0, transition_steps=200, transition_begin=50),
                dmax=optax.linear_schedule(0.0, 5.0, transition_steps=200, transition_begin=50),
            )
        elif norm == "layer":
            layer = LayerNorm()
        else:
            layer = LocalResponseNorm(size=5, k=1.0, alpha=0.1)
        return nn.relu(layer(x))


class TrainState(train_state.TrainState):
    batch_stats: Any


@partial(jax.jit, static_argnames=("model", "steps"))
def initialize(model: CNN, steps: int, seed: int, images: Array) -> TrainState:
    key = jax.random.key(seed, impl="rbg")  # compiles seconds faster than the default on a CPU
    variables = model.init(key, images, training=False)
    return TrainState.create(
        apply_fn=model.apply,
        params=variables["params"],
        batch_stats=variables.get("batch_stats", {}),
        tx=optax.adam(optax.cosine_decay_schedule(5e-3, steps)),
    )


@jax.jit
def train_step(state: TrainState, images: Array, labels: Array) -> tuple[TrainState, Array]:
    def loss_and_stats(params: Any) -> tuple[Array, Any]:
        variables = {"params": params, "batch_stats": state.batch_stats}
        logits, updates = state.apply_fn(variables, images, training=True, mutable="batch_stats")
        targets = optax.smooth_labels(jax.nn.one_hot(labels, 10), 0.1)
        return optax.softmax_cross_entropy(logits, targets).mean(), updates["batch_stats"]

    (loss, batch_stats), grads = jax.value_and_grad(loss_and_stats, has_aux=True)(state.params)
    return state.apply_gradients(grads=grads, batch_stats=batch_stats), loss


@jax.jit
def predict(state: TrainState, images: Array) -> Array:
    """The most likely digits, by the running statistics."""
    variables = {"params": state.params, "batch_stats": state.batch_stats}
    return state.apply_fn(variables, images, training=False).argmax(-1)


def train(state: TrainState, data: Digits, steps: int, seed: int) -> TrainState:
    rng = np.random.default_rng(seed)
    progress = trange(steps, unit="step")
    for step in progress:
        batch = rng.choice(len(data.labels), BATCH_SIZE, replace=False)
        state, loss = train_step(state, data.images[batch], data.labels[batch])
        if step % 20 == 0:
            progress.set_postfix(loss=f"{loss:.3f}", refresh=False)
    return state


def run(args: argparse.Namespace, checkpoint: Path) -> None:
    training, test = load_digits()
    images, labels = training.images[:BATCH_SIZE], training.labels[:BATCH_SIZE]
    model = CNN(NORMS if args.norm == "all" else (args.norm,) * len(NORMS))
    untrained = initialize(model, args.steps, args.seed, images)
    for choice in jaxnorm.explain(train_step, untrained, images, labels):
        print(f"{choice.layer} {choice.shape}: {choice.backend} backend ({choice.reason})")

    checkpoint.write_bytes(
        serialization.to_bytes(train(untrained, training, args.steps, args.seed))
    )
    restored = serialization.from_bytes(untrained, checkpoint.read_bytes())
    print(f"saved and restored step {restored.step}: {checkpoint}")
    print(f"test accuracy: {np.mean(predict(restored, test.images) == test.labels):.1%}")


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--norm", choices=("all", *NORMS), default="all", help="the layers to use")
    parser.add_argument("--steps", type=positive_int, default=400, help="training steps")
    parser.add_argument("--seed", type=non_negative_int, default=0, help="for weights and batches")
    parser.add_argument(
        "--checkpoint", type=Path, metavar="FOLDER", help="keep the checkpoint in this folder"
    )
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = args.checkpoint or Path(temporary)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            parser.error(f"--checkpoint must be a folder that can be written to: {error}")
        run(args, folder / "digits.msgpack")


if __name__ == "__main__":
    main()
