import os

import jax
import pytest
from support import BACKENDS, has_kernels

import jaxnorm

jax.config.update("jax_num_cpu_devices", int(os.environ.get("JAX_NUM_CPU_DEVICES", 4)))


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
