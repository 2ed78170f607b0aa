"""`audit` for NNX: in a copy of the model, the layers of interest note their calls."""

import inspect
from collections.abc import Mapping
from functools import cache, partial
from typing import Any

import jax
from flax import nnx

from jaxnorm._modules.audit import sites
from jaxnorm._modules.audit.judging import report
from jaxnorm._modules.audit.report import Audit
from jaxnorm._modules.audit.sites import Call, Finding, Site, Survey, types_of
from jaxnorm._modules.bridges import Path
from jaxnorm._modules.patching import Adapter, Adapters, check_adapters, check_model
from jaxnorm.nnx._bridge import watching_linen
from jaxnorm.nnx._graph import surround
from jaxnorm.nnx._patch import ORIGIN, base_among, flax_base, origin, patched, why_kept
from jaxnorm.nnx._recognized import run_recognized

_PLACE = "_jaxnorm_place"  # on a watched layer: its path, which transforms then copy with it


def audit(
    model: Any, /, *args: Any, adapters: Mapping[Any, Adapter] | None = None, **kwargs: Any
) -> Audit:
    """Tells what `patch` would do to each norm, and how far each replacement is from its original.

    It also recognizes hand-written layer and RMS norms by what they compute, and returns adapters
    for them. The model is only traced, so one from `nnx.eval_shape` will do, and nothing in it
    changes. Each kind of layer is then run alone, on small random inputs.

    Args:
        model: The model, or one of its methods.
        *args: The arguments of a call. `jax.ShapeDtypeStruct`s may stand for arrays.
        adapters: Your own adapters to check, as `patch` takes them.
        **kwargs: The keyword arguments of that call.

    Example:
        ```python
        import jax.numpy as jnp
        from flax import nnx
        from jaxnorm.nnx import audit, patch

        rngs = nnx.Rngs(0)
        model = nnx.Sequential(nnx.Linear(3, 4, rngs=rngs), nnx.LayerNorm(4, rngs=rngs))
        report = audit(model, jnp.ones((2, 3)))
        assert report.ok and report.rows[0].status == "patched"
        model = patch(model, adapters=report.adapters)
        ```
    """
    model, name = (
        (model.__self__, model.__name__) if inspect.ismethod(model) else (model, "__call__")
    )
    check_model("audit", model, "nnx")
    survey = Survey(check_adapters("audit", adapters))

    def run(parts: Any, args: Any, kwargs: Any) -> None:
        model = nnx.merge(*parts, copy=True)
        with watching_linen(survey):
            getattr(watched(survey, (), model), name)(*args, **kwargs)

    survey.trace(run, nnx.split(model, graph=True), args, kwargs)
    return report(survey)


def watched(survey: Survey, root: Path, model: Any) -> Any:
    """A copy of `model` whose layers are in the survey, and will add their calls to it."""
    model = nnx.clone(model, variables=False, graph=True)
    for place, layer in list(nnx.iter_modules(model, graph=True)):
        path, cls = (*root, *place), type(layer)
        if isinstance(layer, nnx.bridge.ToNNX):
            surround(layer, partial(_call_at, path))
        elif callable(layer):
            finding = _finding(layer, survey.adapters)
            has_children = len(list(nnx.iter_modules(layer, graph=True))) > 1
            is_small = not has_children and sites.are_vectors(jax.tree.leaves(nnx.state(layer)))
            is_flaxs = cls.__module__.startswith("flax.")
            if finding or sites.is_named_norm(cls) or (is_small and not is_flaxs):
                site = Site(origin(cls), finding, run_recognized, has_children=has_children)
                survey.sites.setdefault(path, site)
                setattr(layer, _PLACE, path)
                object.__setattr__(layer, "__class__", _watching_class(cls))
    return model


def _call_at(root: Path, call: Any, /, *args: Any, **kwargs: Any) -> Any:
    if (survey := sites.current.get()) is None:
        return call(*args, **kwargs)
    with survey.at(root):
        return call(*args, **kwargs)


def _finding(layer: Any, adapters: Adapters) -> Finding | None:
    cls = type(layer)
    if adapted := base_among(layer, dict(adapters)):
        return None if dict(adapters)[adapted] is run_recognized else sites.ADAPTED
    if origin(cls) is not cls or sites.is_ours(cls):
        return sites.ALREADY_OURS
    if isinstance(layer, nnx.WeightNorm | nnx.SpectralNorm):
        return sites.WRAPPER
    if flax := flax_base(layer):
        reason = why_kept(layer, flax)
        return Finding("kept", reason) if reason else sites.PATCHED
    return None


@cache
def _watching_class(cls: Any) -> type:
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (survey := sites.current.get()) is not None:
            survey.sites[getattr(self, _PLACE)].calls.append(_call(self, args, kwargs))
        return cls.__call__(self, *args, **kwargs)

    namespace = {"__call__": call, ORIGIN: origin(cls)}
    return type(cls)(cls.__name__, (cls,), namespace, pytree=jax.tree_util.is_tree_node(cls))


def _call(layer: Any, args: Any, kwargs: Any) -> Call:
    twin = nnx.clone(layer, variables=False, graph=True)
    for _, module in list(nnx.iter_modules(twin, graph=True)):
        if _PLACE in vars(module):
            delattr(module, _PLACE)
            object.__setattr__(module, "__class__", origin(type(module)))

    def alone(adapters: Adapters | None) -> Any:
        def run(parts: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
            module = nnx.merge(*parts, copy=True)
            module = module if adapters is None else patched(module, adapters)[0]
            return module(*args, **kwargs), nnx.split(module, graph=True)

        return run

    types = types_of((nnx.split(twin, graph=True), args, kwargs))
    return Call(types, alone, getattr(layer, "axis_name", None))
