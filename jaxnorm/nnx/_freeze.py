"""Freezing an NNX model, and what lets Flax's own `BatchNorm` be frozen and recalibrated."""

from contextlib import nullcontext
from typing import Any

from flax import nnx

from jaxnorm._modules import batch
from jaxnorm._modules.patching import check_model
from jaxnorm._modules.recalibration import is_batch_norm
from jaxnorm._modules.subclasses import View
from jaxnorm.linen._flax_batch import freezing as freezing_linen
from jaxnorm.nnx._batch import BatchNorm
from jaxnorm.nnx._graph import members, owners
from jaxnorm.nnx._patch import subclass
from jaxnorm.nnx._running import RunningNorm
from jaxnorm.nnx._store import NnxStore


class _View(View):
    """A layer of Flax's with our options' defaults, whatever its own attributes are called."""

    unbiased, virtual_batch_size, activation = False, None, None


class FlaxBatchNorm(nnx.BatchNorm):
    """Flax's layer, which computes as ever unless it is frozen or being recalibrated."""

    frozen = False
    set_view = BatchNorm.set_view

    def __call__(self, x: Any, use_running_average: Any = None, *, mask: Any = None) -> Any:
        store = NnxStore(self)
        if batch.tally_in(store) is None:
            return super().__call__(x, self.frozen or use_running_average, mask=mask)
        store.layer = _View(self)
        return batch.batch_norm(store, x, None, use_running_average=False, mask=mask)


def take_in(layer: Any) -> None:
    """Gives a layer of Flax's, or of a subclass, the class that can be frozen and recalibrated."""
    for flax, ours in ((nnx.BatchNorm, FlaxBatchNorm), (nnx.bridge.ToNNX, _Bridge)):
        if isinstance(layer, flax) and not isinstance(layer, ours | BatchNorm):
            cls = ours if type(layer) is flax else subclass(type(layer), ours, None)
            object.__setattr__(layer, "__class__", cls)


def has_moments(owner: Any) -> bool:
    return is_batch_norm([n for n, v in members(owner).items() if isinstance(v, nnx.BatchStat)])


def freeze(model: nnx.Module) -> None:
    """Stops, in place, the running statistics of every norm in `model`, or in a part of one.

    That is each `BatchNorm`, Flax's too, each `BatchRenorm` and each `RunningNorm`, and the batch
    norms behind `nnx.bridge`. They then evaluate in every mode, and `train()` does not undo it.
    Their parameters still get gradients. `model.set_attributes(frozen=False)` undoes it.
    A layer of Flax's gets a subclass that knows `frozen`, and keeps that.

    Raises:
        ValueError: If the model has no such layer, or a hand-written one. Nothing changes then.

    Example:
        ```python
        import jax.numpy as jnp
        from flax import nnx
        from jaxnorm.nnx import freeze

        model = nnx.BatchNorm(1, rngs=nnx.Rngs(0))
        freeze(model)
        model.train()
        model(jnp.array([[1.0], [3.0]]))
        assert model.mean[...] == 0
        ```
    """
    check_model("freeze", model, "nnx")
    modules = dict(nnx.iter_modules(model, graph=True))
    layers = [layer for layer in modules.values() if _can_freeze(layer)]
    for path, module in modules.items():
        if has_moments(module) and not _can_freeze(module):
            raise ValueError(
                f"freeze: the batch norm at {'/'.join(map(str, path)) or 'the root'} is a "
                f"hand-written {type(module).__name__}, which cannot be frozen. Use Flax's "
                "BatchNorm or jaxnorm's there, or freeze the other parts of the model one by one."
            )
    if not layers:
        raise ValueError(f"freeze: {type(model).__name__} has no running statistics.")
    for layer in layers:
        _freeze(layer)


def _can_freeze(module: Any) -> bool:
    if isinstance(module, nnx.bridge.ToNNX):
        return any(map(has_moments, owners(module).values()))
    return isinstance(module, nnx.BatchNorm | RunningNorm)


def _freeze(layer: Any) -> None:
    take_in(layer)
    layer.frozen = True


def _frozen_within(model: Any) -> Any:
    for _, layer in list(nnx.iter_modules(model, graph=True)):
        if _can_freeze(layer):
            _freeze(layer)
    return model


class _Bridge(nnx.bridge.ToNNX):
    """A `ToNNX` that can be frozen."""

    to_nnx__frozen = False  # under any other prefix, it would be taken for a variable

    @property
    def frozen(self) -> bool:
        return self.to_nnx__frozen

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__("to_nnx__frozen" if name == "frozen" else name, value)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with freezing_linen(_frozen_within) if self.frozen else nullcontext():
            return super().__call__(*args, **kwargs)
