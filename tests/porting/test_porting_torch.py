"""Ported options and state dicts give PyTorch's results."""

import jax
import numpy as np
import pytest
from flax import nnx
from porting_support import build_nnx, run_function, run_linen
from support import assert_close, draw

import jaxnorm.linen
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
    assert_close(y, torch.nn.RMSNorm(2, dtype=dtype)(x).detach().numpy())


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
    module.num_batches_tracked += 3
    count_for = "nnx" if momentum is None else None
    nnx.update(layer, *porting.torch.variables(module.state_dict(), count_for=count_for).values())
    for x in (X, X * 2 + 1):
        assert_close(layer(x), call(module, x))
    assert_close({"mean": layer.mean[...], "var": layer.var[...]}, running_stats(module))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_tensors_are_widened_and_copied(dtype):
    model = randomized(torch.nn.Sequential(torch.nn.Linear(2, 64), torch.nn.BatchNorm1d(64)))
    weights = model.to(dtype).state_dict(keep_vars=True)
    assert weights["1.weight"].requires_grad
    keys = {
        "params": {"scale": "1.weight", "bias": "1.bias"},
        "batch_stats": {"mean": "1.running_mean", "var": "1.running_var"},
    }
    expected = jax.tree.map(lambda key: weights[key].detach().double().numpy(), keys)
    variables = porting.torch.variables(weights, "1")
    model[1].reset_parameters()
    assert {array.dtype.name for array in jax.tree.leaves(variables)} == {"float32"}
    assert_close(variables, expected, 0)


def test_dtype_is_that_of_the_parameters():
    options = porting.torch.layer_norm(4, device="cpu", dtype=torch.bfloat16)
    assert build_nnx("layer_norm", options, 4).scale[...].dtype.name == "bfloat16"


@pytest.mark.parametrize(
    ("layer", "source", "args", "layout"),
    [
        ("batch_norm", "BatchNorm2d", (6,), FIRST),
        ("layer_norm", "LayerNorm", (4,), {}),
        ("rms_norm", "RMSNorm", (4,), {}),
        ("group_norm", "GroupNorm", (3, 6), FIRST),
        ("instance_norm", "InstanceNorm2d", (6, 1e-5, 0.1, True), FIRST),
    ],
)
def test_a_bfloat16_layer_returns_bfloat16(layer, source, args, layout):
    module = randomized(getattr(torch.nn, source)(*args, dtype=torch.bfloat16)).eval()
    options = getattr(porting.torch, layer)(*args, dtype=torch.bfloat16) | layout
    variables, x = porting.torch.variables(module.state_dict()), X.astype("bfloat16")
    expected = module(torch.tensor(X).bfloat16()).detach().double().numpy()
    norm = build_nnx(layer, options, X.shape[options.get("axis", -1)])
    nnx.update(norm, *variables.values())
    norm.eval()
    for y in (run_linen(layer, options, variables, x)[0], norm(x)):
        assert_close(y, expected, dtype="bfloat16")


@pytest.mark.parametrize("api", ["linen", "nnx", "function"])
def test_a_plain_average_continues(api):
    module, x = torch.nn.BatchNorm1d(1, momentum=None), np.float32([[-1], [1]])
    for _ in range(100):
        call(module, x + 5)
    options = porting.torch.batch_norm(1, momentum=None)
    variables = porting.torch.variables(module.state_dict(), count_for=api)
    if api == "linen":
        layer = jaxnorm.linen.BatchNorm(use_running_average=False, **options)
        _, updates = layer.apply(variables, x, mutable=["batch_stats", "finetune"])
        mean, count = updates["batch_stats"]["mean"], updates["finetune"]["count"]
    elif api == "nnx":
        layer = build_nnx("batch_norm", options, 1)
        nnx.update(layer, *variables.values())
        layer(x)
        mean, count = layer.mean[...], layer.finetune_count[...]
    else:
        stats = jaxnorm.RunningStats(**variables["batch_stats"])
        _, stats = jaxnorm.batch_norm(x, None, None, stats, training=True, **options)
        mean, count = stats.mean, stats.count
    call(module, x)
    assert_close(mean, np.array([500 / 101]))
    assert_close(mean, module.running_mean.numpy())
    assert count == module.num_batches_tracked.item() == 101


def test_sync_batch_norm():
    module = torch.nn.SyncBatchNorm(6, momentum=0.25)
    options = porting.torch.batch_norm(6, momentum=0.25, process_group=module.process_group)
    assert options == porting.torch.batch_norm(momentum=0.25)


def test_a_pruned_layer_loads_after_the_advised_call():
    module = randomized(torch.nn.LayerNorm(4))
    prune = pytest.importorskip("torch.nn.utils.prune")
    prune.l1_unstructured(module, "weight", 0.5)
    with pytest.raises(ValueError, match=r"'weight_orig'.*prune.remove"):
        porting.torch.variables(module.state_dict())
    prune.remove(module, "weight")
    variables = porting.torch.variables(module.state_dict())
    y, _ = run_linen("layer_norm", porting.torch.layer_norm(), variables, X)
    assert_close(y, call(module))
