"""Keeps the types that JAX gives to arrays on a mesh in order."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any, TypeVar

import jax
from jax import lax

T = TypeVar("T")


def varying_axes(x: jax.Array) -> frozenset[Any]:
    """The `shard_map` axes along which `x` may differ between devices."""
    return varying_type(jax.typeof(x))


def varying_type(type_: Any) -> frozenset[Any]:
    return type_.manual_axis_type.varying


def vary_along(axes: frozenset[Any], x: jax.Array) -> jax.Array:
    missing = tuple(sorted(axes - varying_axes(x), key=str))
    return lax.pcast(x, missing, to="varying") if missing else x


def vary_together(tree: T) -> T:
    """Marks each array as varying wherever any of them does.

    The transpose of that mark is the sum over devices that a replicated parameter's gradient
    needs, and which a hand-written gradient would otherwise drop.
    """
    everywhere = frozenset().union(*map(varying_axes, jax.tree.leaves(tree)))
    return jax.tree.map(partial(vary_along, everywhere), tree)


def on_all_features(flag: jax.Array, features: Any, count: jax.Array) -> jax.Array:
    """Whether `flag` holds on every shard, where `shard_map` splits features that share a count."""
    split = frozenset().union(*map(varying_axes, jax.tree.leaves(features))) - varying_axes(count)
    axes = tuple(sorted(split & varying_axes(flag), key=str))
    return lax.pmin(flag.astype("int32"), axes) > 0 if axes else flag


def may_hide_features(batch_axes: Collection[Any]) -> bool:
    """Whether another mapped axis could split the features, unseen by `on_all_features`.

    Under `pmap` and `check_vma=False`, nothing is marked as varying, not even the shard's index.
    """
    mesh = jax.sharding.get_abstract_mesh()
    others = (name for name in mesh.manual_axes if name not in batch_axes and mesh.shape[name] > 1)
    return any(not varying_axes(lax.axis_index(name)) for name in others)


def sharded_like(
    results: Any, function: Callable[..., T], *args: Any, free: Collection[int] = ()
) -> T:
    """Calls `function(*args)`, whose results are to be sharded as the arrays `results` are.

    On an explicit mesh, XLA is left to place everything in between. Groups and ghost batches
    split an axis in ways that a sharding type cannot express.

    Under a `shard_map` over only some axes, JAX cannot take that through the gradient of a scan.
    There the arguments are gathered instead, but for the `free` axes of those that have the rank
    of the first result. `function` must not cut or reshape those axes.
    """
    meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(args))
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    if mesh is None:
        return function(*args)
    shardings = jax.tree.map(
        lambda a: jax.NamedSharding(mesh, jax.typeof(a).sharding.spec), results
    )
    if not mesh.manual_axes:
        axes = mesh.explicit_axes
        return jax.sharding.auto_axes(function, axes=axes, out_sharding=shardings)(*args)
    rank = jax.tree.leaves(results)[0].ndim

    def gathered(array: Any) -> Any:
        spec = jax.typeof(array).sharding.spec
        kept = (names if i in free and len(spec) == rank else None for i, names in enumerate(spec))
        return jax.reshard(array, jax.NamedSharding(mesh, jax.P(*kept))) if any(spec) else array

    return jax.reshard(function(*jax.tree.map(gathered, args)), shardings)


def splits_only(x: jax.Array, axes: Collection[int]) -> bool:
    """Whether a wholly explicit mesh splits `x`, and on no other axes."""
    sharding = jax.typeof(x).sharding
    mesh, split = sharding.mesh, {i for i, names in enumerate(sharding.spec) if names}
    return bool(split) and mesh.explicit_axes == mesh.axis_names and split <= set(axes)


@partial(jax.jit, static_argnums=(0, 1), inline=True)
def on_each_shard(function: Callable[..., T], static: Any, x: jax.Array, *args: Any) -> T:
    """Calls `function(*static, *args)` on each device's share, so that it can run a kernel.

    The arguments have the rank of `x`, and its size or 1 on each axis. The results have its shape.
    """
    sharding = jax.typeof(x).sharding

    def split_like_x(array: jax.Array) -> jax.P:
        sizes = zip(sharding.spec, array.shape, x.shape, strict=True)
        return jax.P(*(names if size == n else None for names, size, n in sizes))

    specs = jax.tree.map(split_like_x, args)
    args = jax.reshard(args, jax.tree.map(partial(jax.NamedSharding, sharding.mesh), specs))
    body = partial(function, *static)
    return jax.shard_map(body, mesh=sharding.mesh, in_specs=specs, out_specs=sharding.spec)(*args)
