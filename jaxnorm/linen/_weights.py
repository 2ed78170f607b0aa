"""Wrappers that normalize the weights of a linen layer."""

from collections.abc import Callable, Iterable
from dataclasses import field
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax import Array

from jaxnorm._backends.spec import EpsilonRule, Shape
from jaxnorm._core.checks import AxesLike, check_flag
from jaxnorm._functional.lengths import l2_normalize
from jaxnorm._functional.spectral import Order
from jaxnorm._modules import weights
from jaxnorm._modules.bridges import is_bridge
from jaxnorm._modules.kernel_axes import FeatureAxes, is_auto, output_axes
from jaxnorm._modules.subclasses import check_fields
from jaxnorm.linen._owners import candidates, find_owners

# From a parameter's path, such as "Dense_0/kernel", and its value to the value that the layer sees.
Change = Callable[[str, Array], Array]
FindAxes = Callable[[str, Array], AxesLike]  # from the same to the output features


def _call_changed(wrapper: Any, change: Change, args: Any, kwargs: Any, *, init: bool) -> Any:
    """With `init`, the layer creates its parameters first, and stores the changed ones."""
    layer = wrapper.layer_instance
    is_changed: dict[str, bool] = {}

    def change_leaf(keys: Any, value: Any) -> Array:
        path = jax.tree_util.keystr(keys[1:], simple=True, separator="/")  # less the collection
        kernel = jnp.asarray(value)
        result = change(f"{layer.name}/{path}", kernel)
        is_changed[path] = result is not kernel
        return result

    def call(layer: Any) -> Any:
        return layer(*args, **kwargs)

    def change_all(variables: Any) -> Any:
        return jax.tree.map_with_path(change_leaf, variables)

    result = nn.map_variables(call, "params", trans_in_fn=change_all, init=init)(layer)
    if not any(is_changed.values()):
        weights.refuse_to_do_nothing(wrapper, is_changed)
    return result


def _axes_finder(wrapper: Any, args: Any, kwargs: Any) -> FindAxes:
    """For one call with these arguments, which it traces once more if it has to."""
    layer = wrapper.layer_instance
    owners = cache(lambda: find_owners(layer, args, kwargs))

    def find(path: str, kernel: Array) -> AxesLike:
        if not is_auto(wrapper):
            return weights.given_axes(wrapper)
        inner = path.removeprefix(f"{layer.name}/").removesuffix("/value")
        if inner.rpartition("/")[2] != "kernel":
            return -1
        is_own = layer.has_variable("params", inner) and not is_bridge(layer)
        layers = [layer] if is_own else candidates(owners(), inner, kernel.shape)
        return output_axes(wrapper, path, kernel.ndim, layers)

    return find


def _name(wrapper: Any, collection: str, path: str, suffix: str) -> str:
    """Of the wrapper's variable for a parameter, whether or not that is boxed as it once was.

    As in Flax, a box such as `nn.Partitioned` adds "/value" to the path.
    """
    other = path.removesuffix("/value") if path.endswith("/value") else f"{path}/value"
    names = [f"{path}/{suffix}", f"{other}/{suffix}"]
    return next((name for name in names if wrapper.has_variable(collection, name)), names[0])


def _picks(words: Iterable[str], path: str, parameter: Array) -> bool:
    """A word may be any part of the path, but "kernel" and "bias" are of the parameter's name."""
    name = path.removesuffix("/value").rpartition("/")[2]
    may_be_kernel = name == "kernel" or parameter.ndim > 1
    places = {"kernel": name if may_be_kernel else "", "bias": name}
    return any(word in places.get(word, path) for word in words)


def _with_scale(wrapper: Any, formula: Callable[..., Array], find_axes: FindAxes) -> Change:
    """Applies `formula` to the parameters that the filter picks, each with its own scale."""
    words = wrapper.variable_filter
    words = [words] if isinstance(words, str) else words

    def change(path: str, kernel: Array) -> Array:
        name = _name(wrapper, "params", path, "scale")
        if words and not _picks(words, path, kernel):
            # Flax's filter picks more. What it has trained with a scale must go on having one.
            is_flaxs = any(word in path for word in words) and wrapper.has_variable("params", name)
            if not is_flaxs:
                return kernel
        axes, scale = find_axes(path, kernel), None
        if wrapper.use_scale:
            if wrapper.has_variable("params", name):
                stored = nn.unbox(wrapper.get_variable("params", name))
                weights.check_scale(wrapper, kernel, axes, stored)
            shape = weights.scale_shape(wrapper, kernel, axes)
            scale = wrapper.param(name, wrapper.scale_init, shape, wrapper.param_dtype)
        return formula(wrapper, kernel, axes, scale)

    return change


class WeightNorm(nn.WeightNorm):
    """Runs a layer with `jaxnorm.weight_norm` of its kernels.

    It has the options and the variables of `flax.linen.WeightNorm`. Unlike that, it sums
    half-precision weights in float32, and its filter looks for `"kernel"` and `"bias"` only in a
    parameter's own name.
    """

    @nn.compact
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Calls the wrapped layer with these arguments."""
        change = _with_scale(self, weights.normalized, _axes_finder(self, args, kwargs))
        return _call_changed(self, change, args, kwargs, init=self.is_initializing())


class SpectralNorm(nn.SpectralNorm):
    """Runs a layer with `jaxnorm.spectral_norm` of each parameter that has two or more axes.

    It has the options and the variables of `flax.linen.SpectralNorm`. Unlike that, it iterates in
    float32 or wider, and recovers from a kernel that starts as zeros.

    Attributes:
        feature_axes: The axis or axes of a kernel's output features. All others are read as one.
            By default each kernel's layer tells them, as for `WeightStandardization`. Variables
            from Flax's wrapper keep the last axis, which they were trained with.
        order: For a layer ported from PyTorch, whose porter sets it. The wrapper then stores the
            other singular vector `v` too, and iterates only when it updates them: `"vu"` renews `v`
            first, and `"uv"` renews `u` first.
    """

    feature_axes: FeatureAxes = field(default="auto", kw_only=True)
    order: Order | None = field(default=None, kw_only=True)

    @nn.compact
    def __call__(self, *args: Any, update_stats: bool, **kwargs: Any) -> Any:
        """Calls the wrapped layer with the other arguments.

        Args:
            *args: The layer's.
            update_stats: Whether to store the iteration's `u` and `sigma`.
            **kwargs: The layer's.
        """
        check_fields(self)
        update = check_flag(type(self).__name__, "update_stats", update_stats)
        collection, dtype = self.collection_name, self.param_dtype
        find_axes = _axes_finder(self, args, kwargs)

        def change(path: str, kernel: Array) -> Array:
            if not weights.has_spectrum(self, kernel):
                return kernel

            def variable(name: str, *init: Any) -> Any:
                return self.variable(collection, _name(self, collection, path, name), *init)

            def random_start(shape: Shape) -> Array:
                start = jax.random.normal(self.make_rng("params"), shape, dtype)
                return l2_normalize(start) if self.order else start

            u = nn.unbox(self.get_variable(collection, _name(self, collection, path, "u")))
            axes = find_axes(path, kernel) if u is None else weights.spectral_axes(self, kernel, u)
            shapes = weights.vector_shapes(self, kernel, axes)
            stored = {name: variable(name, random_start, shape) for name, shape in shapes.items()}
            vectors = {name: vector.value for name, vector in stored.items()}
            stored["sigma"] = variable("sigma", jnp.ones, (), dtype)
            kernel, state = weights.spectrally_normalized(self, kernel, vectors, update=update)
            for name, value in state.items() if update else ():
                stored[name].value = value
            return kernel

        return _call_changed(self, change, args, kwargs, init=self.is_initializing())


class WeightStandardization(nn.Module):
    """Runs a layer with `jaxnorm.standardize_weights` of its kernels.

    The layer's variables are what they would be without the wrapper.

    Attributes:
        layer_instance: The layer.
        epsilon: Keeps the divisor from zero.
        epsilon_rule: How it does so: `"inside"`, `"max"` or `"outside"`.
        fan_in: Whether to divide by the root of the fan-in too.
        dtype: The dtype that the layer gets its kernels in, if not their own or the scale's.
        param_dtype: The dtype of the scales.
        use_scale: Whether each kernel gets a learned scale for each output feature.
        scale_init: The scales' initializer.
        feature_axes: The axis or axes of a kernel's output features. By default each kernel's
            layer tells them, if it is one of Flax's, and otherwise they are the last axis.
        variable_filter: A parameter is standardized if its path contains one of these strings.
            `"kernel"` and `"bias"` must be in its own name.

    Example:
        ```python
        import jax, jax.numpy as jnp
        from flax import linen as nn
        from jaxnorm.linen import WeightStandardization

        layer, x = WeightStandardization(nn.Dense(2)), jnp.ones((1, 3))
        assert jnp.allclose(layer.apply(layer.init(jax.random.key(0), x), x), 0, atol=1e-5)
        ```
    """

    layer_instance: nn.Module
    epsilon: float = 1e-5
    epsilon_rule: EpsilonRule = "inside"
    fan_in: bool = False
    dtype: Any = None
    param_dtype: Any = jnp.float32
    use_scale: bool = False
    scale_init: Callable[..., Any] = nn.initializers.ones
    feature_axes: FeatureAxes = "auto"
    variable_filter: Iterable[str] | None = ("kernel",)

    @nn.compact
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Calls the wrapped layer with these arguments."""
        if self.is_initializing():  # a plain call, so that the kernels are stored as drawn
            self.layer_instance(*args, **kwargs)
        change = _with_scale(self, weights.standardized, _axes_finder(self, args, kwargs))
        return _call_changed(self, change, args, kwargs, init=False)
