"""`patch` for Equinox: the same pytree, in which each norm has changed class."""

import warnings
from typing import Any, TypeVar

import equinox as eqx
import jax

from jaxnorm.equinox._batch import BatchNorm
from jaxnorm.equinox._stateless import GroupNorm, LayerNorm, RMSNorm

Model = TypeVar("Model")

_OURS: dict[type, type] = {
    eqx.nn.BatchNorm: BatchNorm,
    eqx.nn.GroupNorm: GroupNorm,
    eqx.nn.LayerNorm: LayerNorm,
    eqx.nn.RMSNorm: RMSNorm,
}


def patch(model: Model) -> Model:
    """Returns `model`, which may be any pytree, with each of Equinox's norms as jaxnorm's.

    The result has the same leaves in the same order, so the model's `State` and its saved files
    still fit. Patch before you make an optimizer's state, which copies the tree's classes.
    A subclass of a norm stays as it is, with a warning. So does a model that has no norms.

    Example:
        ```python
        import equinox as eqx
        from jaxnorm.equinox import LayerNorm, patch

        model = patch(eqx.nn.Sequential([eqx.nn.LayerNorm(4)]))
        assert isinstance(model[0], LayerNorm)
        ```
    """

    def is_norm(node: Any) -> bool:
        return isinstance(node, tuple(_OURS))

    def switch(node: Any) -> Any:
        if type(node) not in _OURS:
            return node
        twin: Any = object.__new__(_OURS[type(node)])
        vars(twin).update(vars(node))
        return twin

    result = jax.tree.map(switch, model, is_leaf=is_norm)
    norms = [(p, node) for p, node in jax.tree.leaves_with_path(result, is_norm) if is_norm(node)]
    kept = [
        f"model{jax.tree_util.keystr(path)} ({type(node).__name__})"
        for path, node in norms
        if not isinstance(node, tuple(_OURS.values()))
    ]
    if kept:
        advice = "To switch a subclass, derive it from the class in jaxnorm.equinox."
        warnings.warn(f"patch: {', '.join(kept)} stay Equinox's. {advice}", stacklevel=2)
    elif not norms:
        name = type(model).__name__
        warnings.warn(
            f"patch: {name} has none of Equinox's norms, so nothing changes.", stacklevel=2
        )
    return result
