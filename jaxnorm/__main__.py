"""Prints what a bug report needs: versions, devices and backends."""

import importlib.metadata
import platform

import jax

import jaxnorm
from jaxnorm._backends.cpu import library


def main() -> None:
    print(f"jaxnorm {jaxnorm.__version__}")
    for package in ("jax", "jaxlib", "flax", "numpy"):
        print(package, importlib.metadata.version(package))
    print(f"Python {platform.python_version()} on {platform.platform()}")
    print(f"devices: {jax.device_count()} x {jax.devices()[0].device_kind}")
    print("backend xla: available")
    instruction_set, problem = library.load()
    state = (
        f"unavailable: {problem}" if problem else f"available, instruction set {instruction_set}"
    )
    print(f"backend cpu: {state}")
    try:
        with jaxnorm.use_backend("gpu"):
            jaxnorm.explain(jaxnorm.layer_norm, jax.ShapeDtypeStruct((1024, 1024), "float32"))
        print("backend gpu: available on request")
    except ValueError as refusal:
        print(f"backend gpu: unavailable ({refusal})")


if __name__ == "__main__":
    main()
