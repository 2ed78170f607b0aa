"""`audit` for linen: an interceptor notes the layers while the model is traced."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import jax
from flax import linen as nn

from jaxnorm._modules.audit import sites
from jaxnorm._modules.audit.judging import report
from jaxnorm._modules.audit.recognition import is_reading
from jaxnorm._modules.audit.report import Audit
from jaxnorm._modules.audit.sites import Call, Finding, Site, Survey, types_of
from jaxnorm._modules.bridges import Path, converting, is_bridge_call
from jaxnorm._modules.patching import Adapter, Adapters, check_adapters, check_model, merge_adapters
from jaxnorm.linen._bridge import watch_nnx
from jaxnorm.linen._intercept import base_among, flax_base, why_kept
from jaxnorm.linen._patch import origin, patched
from jaxnorm.linen._recognized import keys_for, run_recognized, unbound


def audit(
    model: nn.Module,
    variables: Mapping[str, Any],
    /,
    *args: Any,
    adapters: Mapping[Any, Adapter] | None = None,
    **kwargs: Any,
) -> Audit:
    """Tells what `patch` would do to each norm, and how far each replacement is from its original.

    It also recognizes hand-written layer and RMS norms by what they compute, and returns adapters
    for them. The model is only traced, so `jax.ShapeDtypeStruct`s will do for all arrays, and
    nothing changes. Each kind of layer is then run alone, on small random inputs.

    Args:
        model: The model.
        variables: Its variables.
        *args: The other arguments of `model.apply`.
        adapters: Your own adapters to check, as `patch` takes them.
        **kwargs: The keyword arguments of `model.apply`, such as `method`, `mutable` or `rngs`.

    Example:
        ```python
        import jax, jax.numpy as jnp
        from flax import linen as nn
        from jaxnorm.linen import audit, patch

        model, x = nn.Sequential([nn.Dense(4), nn.LayerNorm()]), jnp.ones((2, 3))
        report = audit(model, jax.eval_shape(model.init, jax.random.key(0), x), x)
        assert report.ok and report.rows[0].status == "patched"
        model = patch(model, adapters=report.adapters)
        ```
    """
    check_model("audit", model, "linen")
    cls, earlier = origin(type(model))
    survey = Survey(merge_adapters(earlier, check_adapters("audit", adapters)))
    original: Any = object.__new__(cls)
    vars(original).update(vars(model))

    def run(variables: Any, args: Any, kwargs: Any) -> None:
        with watching(survey):
            original.apply(variables, *args, **kwargs)

    survey.trace(run, variables, args, kwargs)
    return report(survey)


@contextmanager
def watching(survey: Survey) -> Iterator[None]:
    """Within it, the linen layers that are called enter the survey."""
    running: list[tuple[nn.Module, Path]] = []

    def intercept(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        layer = context.module
        is_call = context.method_name == "__call__" and layer.scope is not None
        is_repeated = any(layer is outer for outer, _ in running)  # as through `super`
        if not is_call or is_repeated or is_reading.get():
            return method(*args, **kwargs)
        path = (*survey.root, *layer.path)
        if is_bridge_call(context):
            with converting(layer, partial(watch_nnx, survey, path)):
                return method(*args, **kwargs)
        finding = _finding(layer, survey.adapters, args[0] if args else kwargs.get("x"))
        site = survey.sites.setdefault(path, Site(origin(type(layer))[0], finding, run_recognized))
        if running and running[-1][1] != path:
            survey.sites[running[-1][1]].has_children = True
        if finding or sites.is_named_norm(site.type) or _is_small(layer):
            site.calls.append(_call(layer, args, kwargs))
        running.append((layer, path))
        try:
            return method(*args, **kwargs)
        finally:
            running.pop()

    with nn.intercept_methods(intercept):
        yield


def _is_small(layer: nn.Module) -> bool:
    """Whether it could be a norm by another name."""
    is_flaxs = type(layer).__module__.startswith("flax.")
    return not is_flaxs and sites.are_vectors(jax.tree.leaves(layer.variables))


def _finding(layer: nn.Module, adapters: Adapters, x: Any) -> Finding | None:
    if adapted := base_among(layer, dict(adapters)):
        return None if dict(adapters)[adapted] is run_recognized else sites.ADAPTED
    if sites.is_ours(origin(type(layer))[0]):
        return sites.ALREADY_OURS
    if isinstance(layer, nn.WeightNorm | nn.SpectralNorm):
        return sites.WRAPPER
    if flax := flax_base(layer):
        reason = why_kept(layer, flax, x)
        return Finding("kept", reason) if reason else sites.PATCHED
    return None


def _call(layer: nn.Module, args: Any, kwargs: Any) -> Call:
    twin, variables, streams = unbound(layer)

    def alone(adapters: Adapters | None) -> Any:
        module = twin if adapters is None else patched(twin, adapters)
        return lambda variables, args, kwargs: module.apply(
            variables, method=lambda m: m(*args, **kwargs), mutable=True, rngs=keys_for(streams)
        )

    return Call(types_of((variables, args, kwargs)), alone, getattr(layer, "axis_name", None))
