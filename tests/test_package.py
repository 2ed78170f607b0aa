"""The shape of the package: what it imports, and in which direction."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import jaxnorm

ROOT = Path(jaxnorm.__file__).parent
BELOW_MODULES = {"_backends", "_core", "_functional", "__init__"}

# What each part may import, besides itself. Linen and NNX meet only in their `_bridge.py`.
ALLOWED = {
    "_backends": set(),
    "_core": {"_backends"},
    "_functional": {"_backends", "_core"},
    "__init__": BELOW_MODULES | {"porting"},
    "__main__": BELOW_MODULES,
    "porting": BELOW_MODULES - {"__init__"},
    "_modules": BELOW_MODULES | {"flax"},
    "linen": BELOW_MODULES | {"flax", "_modules"},
    "nnx": BELOW_MODULES | {"flax", "_modules"},
}


def imported_names(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "imports are absolute"
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


@pytest.mark.parametrize(
    "part",
    sorted(p.stem for p in ROOT.iterdir() if p.suffix == ".py" or (p / "__init__.py").exists()),
)
def test_imports_run_one_way(part):
    for path in [*ROOT.glob(f"{part}.py"), *ROOT.glob(f"{part}/**/*.py")]:
        for package, *rest in imported_names(path):
            if package == "jaxnorm":
                target = rest[0] if rest and rest[0] in ALLOWED else "__init__"
                bridged = {"linen", "nnx"} if path.name == "_bridge.py" else set()
                assert target in ALLOWED[part] | {part} | bridged, f"{path} imports {target}"
            elif package in ("flax", "jax"):
                assert package == "jax" or "flax" in ALLOWED[part], f"{path} imports Flax"
                assert not any(name.startswith("_") for name in rest), f"{path}: private {rest}"
            else:
                assert package in {"numpy", *sys.stdlib_module_names}, f"{path} imports {package}"


def test_importing_starts_no_backend_and_no_flax():
    script = """
import sys, jax, jaxnorm, jaxnorm.porting
assert not {"flax", "torch", "jax.experimental.pallas"} & sys.modules.keys()
jax.config.update("jax_num_cpu_devices", 3)  # raises once a backend has started
"""
    subprocess.run([sys.executable, "-c", script], check=True)
