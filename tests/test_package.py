"""The shape of the package: what it imports, and in which direction."""

import ast
import graphlib
import pickle
import re
import subprocess
import sys
from pathlib import Path

import pytest

import jaxnorm

ROOT = Path(jaxnorm.__file__).parent
BELOW_MODULES = {"_backends", "_core", "_functional", "__init__"}

# What each part may import, besides itself. Linen reaches NNX only in its `_bridge.py`.
ALLOWED = {
    "_backends": set(),
    "_core": {"_backends"},
    "_functional": {"_backends", "_core"},
    "_fuse": {"_backends", "_core", "_functional"},
    "_audit": {"_backends", "_core", "_fuse"},
    "_models": {"_audit", "_core", "_fuse", "flax"},
    "_pickles": {"_functional"},
    "__init__": BELOW_MODULES | {"porting", "_fuse", "_models", "_pickles"},
    "__main__": BELOW_MODULES | {"_check"},
    "_check": BELOW_MODULES | {"flax"},
    "porting": BELOW_MODULES - {"__init__"},
    "_modules": BELOW_MODULES | {"flax"},
    "linen": BELOW_MODULES | {"flax", "_audit", "_models", "_modules", "_pickles"},
    "nnx": BELOW_MODULES | {"flax", "_audit", "_models", "_modules", "_pickles", "linen"},
    "equinox": BELOW_MODULES,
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
                bridged = {"nnx"} if path.name == "_bridge.py" else set()
                assert target in ALLOWED[part] | {part} | bridged, f"{path} imports {target}"
            elif package in ("flax", "jax"):
                assert package == "jax" or "flax" in ALLOWED[part], f"{path} imports Flax"
            elif package not in (part, path.stem):  # such as Keras, in _models/keras.py
                assert package in {"numpy", *sys.stdlib_module_names}, f"{path} imports {package}"


def test_no_import_leads_back_to_itself():
    """Imports inside functions count too."""
    files = {("jaxnorm", *p.relative_to(ROOT).with_suffix("").parts): p for p in ROOT.rglob("*.py")}
    files = {name[:-1] if name[-1] == "__init__" else name: path for name, path in files.items()}

    def imported(path):
        names = (tuple(name) for name in imported_names(path))
        return {name if name in files else name[:-1] for name in names} & files.keys()

    graph = {name: imported(path) for name, path in files.items()}
    assert ("jaxnorm", "_core", "plan") in graph["jaxnorm", "_core", "vmap_axes"]
    graphlib.TopologicalSorter(graph).prepare()  # raises for a circle


def private_names(source):
    """Those of JAX and Flax that `source` imports, reaches as attributes, or spells in a string."""
    nodes = list(ast.walk(ast.parse(source)))
    roots, paths = {"jax", "flax"}, []
    for node in nodes:
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            path = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
            paths.append(path)
            if path.startswith(("jax.", "flax.")) or path in ("jax", "flax"):
                roots.add(alias.asname or alias.name.partition(".")[0])
    for node in nodes:
        if isinstance(node, ast.Attribute):
            paths.append(ast.unparse(node))
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            paths.append(node.value)
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr"):
            paths.append(".".join(ast.unparse(part).strip("'") for part in node.args[:2]))
    return [p for p in paths if p.partition(".")[0] in roots and re.search(r"\._[^_]", p)]


def test_no_private_name_of_jax_or_flax_is_read():
    found = {str(path): private_names(path.read_text()) for path in ROOT.glob("**/*.py")}
    assert len(found) > 50 and not any(found.values()), found


@pytest.mark.parametrize(
    "source",
    [
        "from jax._src import config",
        "from flax.linen import _private",
        "import jax\njax._src.config",
        "from flax import linen as nn\nnn.module._context",
        "from jax import lax\ngetattr(lax, '_const', None)",
        "import importlib\nimportlib.import_module('jax._src.core')",
    ],
)
def test_a_private_name_is_noticed(source):
    assert private_names(source)


# Where 0.2.0 kept each function. A pickled layer that holds one names that module.
PICKLED_FUNCTIONS = {
    "batch": "batch_norm batch_renorm",
    "fold": "fold_batch_norm",
    "group": "group_norm instance_norm",
    "layer": "add_layer_norm add_rms_norm layer_norm rms_norm",
    "lengths": "l2_normalize",
    "local_response": "local_response_norm",
    "renorm": "renorm_schedule",
    "running_moments": "init_moments",
    "spectral": "spectral_norm",
    "standardize": "standardize unstandardize",
    "stats": "RunningStats init_stats",
    "update_moments": "update_moments",
    "weights": "standardize_weights weight_norm",
}


def test_pickled_functions_still_resolve():
    for module, names in PICKLED_FUNCTIONS.items():
        for name in names.split():
            stored = f"cjaxnorm._functional.{module}\n{name}\n.".encode()
            assert pickle.loads(stored) is getattr(jaxnorm, name)


def test_linen_needs_no_nnx():
    subprocess.run([sys.executable, Path(__file__).with_name("linen_alone.py")], check=True)


def test_importing_starts_no_backend_and_no_framework():
    script = """
import sys, jax, jaxnorm, jaxnorm.porting
jax.config.update("jax_num_cpu_devices", 3)  # raises once a backend has started
jaxnorm.audit(jaxnorm.fuse(jax.nn.standardize), jax.ShapeDtypeStruct((8, 64), "float32"))
others = {"flax", "equinox", "haiku", "keras", "torch", "jax.experimental.pallas"}
assert not others & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_an_nnx_that_cannot_be_imported_is_explained():
    script = "import sys; sys.modules['flax.nnx'] = None; import jaxnorm.nnx"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert 'pip install --upgrade flax "jax!=0.12.2"' in result.stderr
