"""What every Keras layer's config holds: initializers, the dtype policy and training hooks."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxnorm.porting import _options
from jaxnorm.porting._options import Options

_CONSTANTS = {"zeros": 0, "zero": 0, "ones": 1, "one": 1}
_NO_EFFECT = ("name", "trainable", "autocast", "input_shape", "batch_input_shape")
_HOOKS = {
    "beta_regularizer": "add the penalty to your loss",
    "gamma_regularizer": "add the penalty to your loss",
    "activity_regularizer": "add the penalty to your loss",
    "beta_constraint": "apply the constraint after each optimizer step",
    "gamma_constraint": "apply the constraint after each optimizer step",
}


def common_options(where: str, config: Mapping[str, Any]) -> Options:
    """The options for the arguments that the layer's own function does not name."""
    _options.check_names(where, config, ["dtype", *_NO_EFFECT, *_HOOKS])
    for name, fix in _HOOKS.items():
        if config.get(name) is not None:
            raise ValueError(
                f"{where}: {name} is set, but is no part of a layer in JAX. Pass {name}=None, "
                f"and if you train, {fix}."
            )
    return _policy_options(where, config.get("dtype"))


def initial_value(where: str, name: str, initializer: Any) -> Any:
    """A constant for Keras's initializer, be it a name, an object or a config. Ours pass."""
    if isinstance(initializer, str):
        kind, config = initializer, {}
    elif isinstance(initializer, Mapping):
        kind, config = str(initializer.get("class_name")), initializer.get("config", {})
    elif hasattr(initializer, "get_config"):
        kind, config = type(initializer).__name__, initializer.get_config()
    else:
        return initializer
    if kind.lower() in _CONSTANTS:
        return _CONSTANTS[kind.lower()]
    if kind.lower() == "constant":
        value = config.get("value", 0)
        value = value["config"]["value"] if isinstance(value, Mapping) else value  # a saved array
        return value if np.isscalar(value) else np.asarray(value)
    raise ValueError(
        f"{where}: {name} is {kind!r}, but must be a constant, an array or a JAX initializer. "
        f"If you load the weights, any will do: pass {name}=None."
    )


def _policy_options(where: str, policy: Any) -> Options:
    if isinstance(policy, Mapping):
        policy = policy.get("config", {}).get("name", policy)
    elif hasattr(policy, "compute_dtype"):
        policy = policy.name
    if isinstance(policy, str) and policy.startswith("mixed_"):  # the variables stay in float32
        options = _options.dtype_options(where, policy.removeprefix("mixed_"))
        options.pop("param_dtype")
        return options
    options = _options.dtype_options(where, policy)
    # Every config names float32, and its options should still suit the functions.
    return {} if options.get("param_dtype") == np.float32 else options
