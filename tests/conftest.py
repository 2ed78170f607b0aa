import gc
import os
from unittest import mock

import jax
import pairwise
import pytest
from patch_checks import checking_patches
from support import BACKENDS, has_kernels

import jaxnorm

jax.config.update("jax_num_cpu_devices", int(os.environ.get("JAX_NUM_CPU_DEVICES", 4)))

# Most of the suite's time is spent compiling programs that run once, on tiny arrays, so LLVM's
# optimizer is off. XLA's own passes, which decide what is fused and rounded, still run.
# To test with the compiler as users have it, set XLA_FLAGS, if only to nothing.
QUICK = "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
if jax.__version_info__ < (0, 11):
    QUICK += " --xla_cpu_use_fusion_emitters=false"
with mock.patch.dict(os.environ, XLA_FLAGS=os.environ.get("XLA_FLAGS", QUICK)):
    jax.devices()  # reads the flags, which the examples' processes should not inherit


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    pairwise.mark_the_rest(items)


@pytest.fixture(autouse=True)
def short_collections():
    """JAX's caches hold millions of objects, which the garbage collector need not walk again."""
    gc.freeze()


@pytest.fixture(autouse=True)
def patches():
    """Those that `fuse` has made in this test. Each is checked against its own equations."""
    with checking_patches() as made:
        yield made


def use_backend(name):
    if name == "cpu" and not has_kernels():  # tests/cpu fails if they should be there
        pytest.skip("there are no CPU kernels for the default device")
    return jaxnorm.use_backend(name)


@pytest.fixture(params=BACKENDS)
def backend(request):
    """Runs the test once on each backend that serves every layer."""
    with use_backend(request.param):
        yield request.param


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture
def kernels():
    with use_backend("cpu"):
        yield
