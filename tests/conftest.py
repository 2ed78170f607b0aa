import jax
import pytest
from support import BACKENDS

import jaxnorm

jax.config.update("jax_num_cpu_devices", 4)


@pytest.fixture(params=BACKENDS)
def backend(request):
    """Runs the test once on each backend that serves every layer."""
    with jaxnorm.use_backend(request.param):
        yield request.param


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture
def kernels():
    with jaxnorm.use_backend("cpu"):
        yield
