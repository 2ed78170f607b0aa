"""Ported options and state dicts give PyTorch's results."""

import jax
import numpy as np
import pytest
from flax import nnx
from porting_support import build_nnx, run_function, run_linen
from support import assert_close, draw

from jaxnorm import porting

torch = pytest.importorskip("torch")

X = np.array(draw(0, (3, 6, 2, 4), mean=0.5, spread=2))
FIRST = {"axis": 1}


def randomized(module):
    generator = torch.Generator().manual_seed(0)
    for tensor in module.state_dict().values():
        if tensor.is_floating_point():
            tensor.copy_(torch.rand(tensor.shape, generator=generator) + 0.5)
    return module


def call(module, x=X):
    return module(torch.tensor(x)).detach().numpy()


def running_stats(module):
    return {"mean": module.running_mean.numpy(), "var": module.running_var.numpy()}


@pytest.mark.parametrize(
    ("layer", "source", "args", "layout", "run"),
    [
        ("layer_norm", "LayerNorm", (4,), {}, run_function),
        ("layer_norm", "LayerNorm", ((2, 4), 0.1, True, False), {}, run_linen),
        ("layer_norm", "LayerNorm", (4, 0.1, False), {}, run_linen),
        ("rms_norm", "RMSNorm", (torch.Size([2, 4]), 0.1), {}, run_linen),
        ("group_norm", "GroupNorm", (3, 6, 0.1), FIRST, run_linen),
        ("instance_norm", "InstanceNorm2d", (6,), FIRST, run_function),
        ("instance_norm", "InstanceNorm2d", (6, 0.1, 0.1, False), FIRST, run_linen),
        ("instance_norm", "InstanceNorm2d", (6, 0.1, 0.1, True), FIRST, run_linen),
        ("local_response_norm", "LocalResponseNorm", (5,), FIRST, run_function),
        ("local_response_norm", "LocalResponseNorm", (4, 0.5, 0.6, 2.0), FIRST, run_linen),
    ],
)
def test_layers_without_state(layer, source, args, layout, run):
    module = randomized(getattr(torch.nn, source)(*args))
    variables = porting.torch.variables(module.state_dict()) if module.state_dict() else {}
    y, _ = run(layer, getattr(porting.torch, layer)(*args) | layout, variables, X)
    assert_close(y, call(module))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_default_epsilon_of_rms_norm(dtype, x64):
    x = torch.tensor([1.0, -2.0], dtype=dtype) * torch.finfo(dtype).eps ** 0.5
    y, _ = run_linen("rms_norm", porting.torch.rms_norm(2, None, False, dtype=dtype), {}, x.numpy())
    assert_close(y, torch.nn.RMSNorm(2, dtype=dtype)(x).detach())


@pytest.mark.parametrize("args", [(6,), (6, 0.1, 0.3, False)])
def test_batch_norm_trains_and_evaluates(args):
    module = randomized(torch.nn.BatchNorm2d(*args))
    options = porting.torch.batch_norm(*args) | FIRST
    variables = porting.torch.variables(module.state_dict())
    y, stats = run_linen("batch_norm", options, variables, X, training=True)
    assert_close((y, stats), (call(module), running_stats(module)))
    y, _ = run_linen("batch_norm", options, variables | {"batch_stats": stats}, X)
    assert_close(y, call(module.eval()))


@pytest.mark.parametrize("momentum", [0.1, None])
def test_batch_norm_in_nnx(momentum):
    module = randomized(torch.nn.BatchNorm2d(6, momentum=momentum))
    layer = build_nnx("batch_norm", porting.torch.batch_norm(momentum=momentum) | FIRST, 6)
    variables = porting.torch.variables(module.state_dict())
    nnx.update(layer, variables["params"], variables["batch_stats"])
    for x in (X, X * 2 + 1):
        assert_close(layer(x), call(module, x))
    assert_close({"mean": layer.mean[...], "var": layer.var[...]}, running_stats(module))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_tensors_are_widened_and_copied(dtype):
    model = randomized(torch.nn.Sequential(torch.nn.Linear(2, 64), torch.nn.BatchNorm1d(64)))
    weights = model.to(dtype).state_dict(keep_vars=True)
    assert weights["1.weight"].requires_grad
    names = ("running_mean", "running_var", "bias", "weight")
    expected = [weights[f"1.{name}"].detach().double().numpy() for name in names]
    variables = porting.torch.variables(weights, "1")
    model[1].reset_parameters()
    assert {array.dtype.name for array in jax.tree.leaves(variables)} == {"float32"}
    assert_close(variables, expected, 0)


def test_dtype_is_that_of_the_parameters():
    options = porting.torch.layer_norm(4, device="cpu", dtype=torch.bfloat16)
    assert build_nnx("layer_norm", options, 4).scale[...].dtype.name == "bfloat16"
