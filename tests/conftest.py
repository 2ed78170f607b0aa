import jax
import pytest
from support import BACKENDS

import jaxnorm

jax.config.update("jax_num_cpu_devices", 4)


def use_backend(name):
    if name == "cpu" and jax.default_backend() != "cpu":
        pytest.skip("the default device is not the CPU")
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
