"""Trains data-parallel on jax.distributed, with batch statistics that span all devices.

By default this starts two CPU processes on loopback. On a cluster, run it on every host with
`--coordinator HOST:PORT --processes N --process-id I`, where HOST runs process 0.
"""

import argparse
import sys
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from _digits import load_digits
from _flags import new_parser, non_negative_int, positive_int
from _launcher import LOOPBACK, keep_collectives_on_loopback, launch
from flax import linen as nn
from flax import traverse_util
from jax import Array
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxnorm.linen import BatchNorm, BatchRenorm

OPTIMIZER = optax.sgd(0.05, momentum=0.9)


class MLP(nn.Module):
    @nn.compact
    def __call__(self, x: Array, *, training: bool) -> Array:
        # axis_name makes the shards on that mesh axis one batch.
        options = {"use_running_average": not training, "momentum": 0.9, "axis_name": "data"}
        x = x.reshape(len(x), -1)
        for norm in (BatchNorm(**options), BatchRenorm(rmax=1.5, dmax=0.5, **options)):
            x = nn.relu(norm(nn.Dense(64, use_bias=False)(x)))
        return nn.Dense(10)(x)


def shard_loss(params: Any, stats: Any, images: Array, labels: Array) -> tuple[Array, Any]:
    """Runs on each device's shard, and returns the whole batch's loss and statistics."""
    variables = {"params": params, "batch_stats": stats}
    logits, updates = MLP().apply(variables, images, training=True, mutable="batch_stats")
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()
    return jax.lax.pmean(loss, "data"), updates["batch_stats"]


@partial(jax.jit, static_argnames="mesh")
def train_step(mesh: Mesh, state: Any, images: Array, labels: Array) -> tuple[Any, Array]:
    params, stats, optimizer = state
    specs = (P(), P(), P("data"), P("data"))
    batch_loss = jax.shard_map(shard_loss, mesh=mesh, in_specs=specs, out_specs=P())
    (loss, stats), grads = jax.value_and_grad(batch_loss, has_aux=True)(
        params, stats, images, labels
    )
    updates, optimizer = OPTIMIZER.update(grads, optimizer)
    return (optax.apply_updates(params, updates), stats, optimizer), loss


def place(mesh: Mesh, spec: P, tree: Any) -> Any:
    """Arrays that every process holds, as global ones. Each process copies only its shards."""
    sharding = NamedSharding(mesh, spec)
    return jax.tree.map(
        lambda array: jax.make_array_from_callback(array.shape, sharding, array.__getitem__),
        jax.device_get(tree),
    )


def train(mesh: Mesh, steps: int, batch_size: int) -> dict[str, np.ndarray]:
    """The loss of each step, the test accuracy and the final running statistics."""
    training, test = load_digits()
    key = jax.random.key(0, impl="rbg")
    variables = jax.jit(partial(MLP().init, training=False))(key, test.images)
    params = variables["params"]
    state = place(mesh, P(), (params, variables["batch_stats"], OPTIMIZER.init(params)))
    rng, losses = np.random.default_rng(0), []  # every process draws the same batches
    for step in range(steps):
        batch = rng.integers(len(training.labels), size=batch_size)
        images, labels = place(mesh, P("data"), (training.images[batch], training.labels[batch]))
        state, loss = train_step(mesh, state, images, labels)
        losses.append(float(loss))
        if step % 10 == 0 and jax.process_index() == 0:
            print(f"step {step}: loss {losses[-1]:.4f}", flush=True)
    params, stats, _ = jax.device_get(state)
    evaluate = jax.jit(partial(MLP().apply, training=False))
    logits = np.asarray(evaluate({"params": params, "batch_stats": stats}, test.images))
    results = {"losses": np.array(losses), "accuracy": np.mean(logits.argmax(-1) == test.labels)}
    return results | traverse_util.flatten_dict(stats, sep="/")


def work(args: argparse.Namespace) -> None:
    """One process's part."""
    is_local = args.coordinator.startswith(f"{LOOPBACK}:")
    if is_local:
        keep_collectives_on_loopback()
    jax.distributed.initialize(
        args.coordinator,
        args.processes,
        args.process_id,
        coordinator_bind_address=args.coordinator if is_local else None,
    )
    if args.batch_size % jax.device_count():
        sys.exit(f"error: --batch-size must be a multiple of the {jax.device_count()} devices")
    results = train(Mesh(jax.devices(), ("data",)), args.steps, args.batch_size)
    if jax.process_index() == 0:
        if args.output:
            with args.output.open("wb") as file:
                np.savez(file, **results)
        print(f"processes: {jax.process_count()}, devices: {jax.device_count()}")
        print(f"test accuracy: {results['accuracy']:.1%}")
    jax.distributed.shutdown()


def parse_flags() -> argparse.Namespace:
    parser = new_parser(__doc__)
    parser.add_argument("--processes", type=positive_int, default=2, help="how many in all")
    parser.add_argument("--coordinator", metavar="HOST:PORT", help="join it, and start nothing")
    parser.add_argument("--process-id", type=non_negative_int, help="with --coordinator; from 0")
    parser.add_argument("--steps", type=positive_int, default=100, help="training steps")
    parser.add_argument("--batch-size", type=positive_int, default=64, help="over all devices")
    parser.add_argument("--output", type=Path, help="an .npz for losses and running statistics")
    args = parser.parse_args()
    if (args.coordinator is None) != (args.process_id is None):
        parser.error("--coordinator and --process-id go together")
    if args.coordinator is not None:
        host, _, port = args.coordinator.rpartition(":")
        if not (host and port.isdecimal() and 0 < int(port) < 2**16):
            parser.error(f"--coordinator is {args.coordinator!r}, but must be HOST:PORT")
        if args.process_id >= args.processes:
            parser.error(f"--process-id must be below --processes, which is {args.processes}")
    if args.batch_size % args.processes:
        parser.error(f"--batch-size must be a multiple of --processes, which is {args.processes}")
    writes = args.output and not args.process_id
    if writes and (args.output.is_dir() or not args.output.parent.is_dir()):
        parser.error(f"--output is {args.output}, but must be a file in a folder that exists")
    return args


def main() -> None:
    args = parse_flags()
    if args.coordinator is None:
        launch([sys.executable, *sys.argv], args.processes)
    else:
        work(args)


if __name__ == "__main__":
    main()
