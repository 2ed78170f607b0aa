"""Prints what a bug report needs: versions, devices and backends."""

import argparse
import importlib.metadata
import platform
import sys

import jax

import jaxnorm
from jaxnorm._backends import gpu
from jaxnorm._backends.cpu import library


def _describe() -> list[str]:
    """Returns the backends that can run on the default device."""
    backends = ["xla"]
    print(f"jaxnorm {jaxnorm.__version__}")
    for package in ("jax", "jaxlib", "flax", "numpy"):
        print(package, importlib.metadata.version(package))
    print(f"Python {platform.python_version()} on {platform.platform()}")
    try:
        importlib.import_module("jaxnorm.nnx")
    except ImportError as error:
        print(f"NNX: unavailable: {error}")
    else:
        print("NNX: available")
    print(f"devices: {jax.device_count()} x {jax.devices()[0].device_kind}")
    print("backend xla: available")
    instruction_set, problem = library.load()
    state = (
        f"unavailable: {problem}" if problem else f"available, instruction set {instruction_set}"
    )
    print(f"backend cpu: {state}")
    if not problem and jax.default_backend() == "cpu":
        backends.append("cpu")
    if reason := gpu.why_unavailable():
        print(f"backend gpu: unavailable ({reason})")
    else:
        print("backend gpu: available on request")
        backends.append("gpu")
    return backends


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m jaxnorm", description=__doc__)
    meaning = "also check every layer and fuse against float64, time the layers, and give a verdict"
    parser.add_argument("--check", action="store_true", help=meaning)
    should_check, backends = parser.parse_args().check, _describe()
    if not should_check:
        return 0
    from jaxnorm._check import verdict  # late, since it imports Flax

    return verdict.run(backends)


if __name__ == "__main__":
    sys.exit(main())
