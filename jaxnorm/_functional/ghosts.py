"""Ghost batches: runs of consecutive examples that are normalized apart."""

import math
from dataclasses import replace

import jax

from jaxnorm._backends.spec import Arrays
from jaxnorm._core.checks import Checker
from jaxnorm._core.options import check_integer
from jaxnorm._core.passes import Plan
from jaxnorm._functional.shapes import split_axis


def check_ghost_size(check: Checker, plan: Plan, value: int) -> int:
    """A `virtual_batch_size` that divides the batch of all shards that share statistics."""
    size = check_integer(check.layer, "virtual_batch_size", value, low=1)
    if 0 not in plan.spec.reduced:
        raise check.error(
            f"virtual_batch_size needs a batch on axis 0, but that is a feature axis of x of "
            f"shape {check.x.shape}."
        )
    for shards in {len(group) for group in plan.sync.groups} if plan.sync else {1}:
        batch = check.x.shape[0] * shards
        if batch % size != 0:
            across = f" ({shards} shards of {check.x.shape[0]})" if shards > 1 else ""
            raise check.error(
                f"virtual_batch_size={size} does not divide the batch size {batch}{across}. "
                "Pass a divisor, or drop the last, smaller batch."
            )
    return size


def split_batch(plan: Plan, inputs: Arrays, size: int | None) -> tuple[Plan, Arrays]:
    """Adds a leading axis that counts ghost batches; with no `size`, there is one.

    A ghost batch may straddle shards, so a shard is cut into the largest pieces that never do.
    """
    if size is None:
        inputs = jax.tree.map(lambda array: array[None], inputs)
    else:
        batch = inputs["x"].shape[0]
        piece = size if batch % size == 0 else math.gcd(batch, size)
        inputs = jax.tree.map(lambda array: split_axis(array, 0, batch // piece, piece), inputs)
        if plan.sync is not None:
            plan = replace(plan, sync=replace(plan.sync, pieces=size // piece))
    return replace(plan, spec=plan.spec.mapped(shared=False)), inputs
