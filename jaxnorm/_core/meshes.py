"""Keeps the types that JAX gives to arrays on a mesh in order."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax import lax

T = TypeVar("T")


def varying_axes(x: jax.Array) -> frozenset[Any]:
    """The `shard_map` axes along which `x` may differ between devices."""
    return jax.typeof(x).manual_axis_type.varying


def vary_together(tree: T) -> T:
    """Marks each array as varying wherever any of them does.

    The transpose of that mark is the sum over devices that a replicated parameter's gradient
    needs, and which a hand-written gradient would otherwise drop.
    """
    everywhere = frozenset().union(*map(varying_axes, jax.tree.leaves(tree)))

    def mark(x: jax.Array) -> jax.Array:
        missing = tuple(sorted(everywhere - varying_axes(x), key=str))
        return lax.pcast(x, missing, to="varying") if missing else x

    return jax.tree.map(mark, tree)


def sharded_like(results: Any, function: Callable[..., T], *args: Any) -> T:
    """Calls `function(*args)`, whose results are to be sharded as the arrays `results` are.

    On an explicit mesh, XLA is left to place everything in between. Groups and ghost batches
    split an axis in ways that a sharding type cannot express.
    """
    meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(args))
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    # JAX cannot differentiate a change of axis types inside a partial shard_map.
    if mesh is None or mesh.manual_axes:
        return function(*args)
    shardings = jax.tree.map(
        lambda a: jax.NamedSharding(mesh, jax.typeof(a).sharding.spec), results
    )
    return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=shardings)(*args)
