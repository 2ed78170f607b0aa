"""Layers under PyTorch's weight and spectral norm, against PyTorch."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from support import assert_close, draw

import jaxnorm.linen
import jaxnorm.nnx
from jaxnorm import porting

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    return torch


def flax_layer(api, source):
    """The twin of a layer of PyTorch's, for channels last."""
    name, options = type(source).__name__, dict(use_bias=source.bias is not None)
    if "Linear" in name:
        kind, sizes = (
            "Dense" if api == "linen" else "Linear",
            (source.in_features, source.out_features),
        )
    else:
        kind, sizes = "Conv", (source.in_channels, source.out_channels)
        pads = list(source.padding)
        options |= dict(kernel_size=source.kernel_size, strides=source.stride)
        options["kernel_dilation"] = source.dilation
        if "Transpose" in name:
            kind, options["transpose_kernel"] = "ConvTranspose", True
            pads = [size - 1 - pad for size, pad in zip(source.kernel_size, pads, strict=True)]
        else:
            options["feature_group_count"] = source.groups
        options["padding"] = [(pad, pad) for pad in pads]
    if api == "linen":
        return getattr(nn, kind)(sizes[1], **options)
    return getattr(nnx, kind)(*sizes, **options, rngs=nnx.Rngs(0))


def ported(api, source, weights, prefix):
    """The parameters, with linen's keys, and a function of them and of `x`."""
    transposed = "Transpose" in type(source).__name__
    dim = getattr(source, "ambiguous_dim", None)
    options, variables = porting.torch.wrapper(weights, prefix, transposed=transposed, dim=dim)
    is_spectral = "batch_stats" in variables
    wrap = partial(
        getattr(getattr(jaxnorm, api), "SpectralNorm" if is_spectral else "WeightNorm"), **options
    )
    mode = dict(update_stats=source.training) if is_spectral else {}

    def call(params, x):
        if api == "linen":
            layer, state = wrap(flax_layer(api, source)), variables | {"params": params}
            return layer.apply(state, x, **mode, mutable="batch_stats")[0]
        layer = wrap(flax_layer(api, source), rngs=nnx.Rngs(0))
        nnx.update(layer, *(variables | {"params": params}).values())
        return layer(x, **mode)

    return variables["params"], call


def assert_matches(torch, api, layers, shape, wire=None):
    """`layers` is a ModuleDict, and `wire(layers, x, activation)` a model of them."""
    wire = wire or (lambda layers, x, activation: layers["0"](x))
    weights = {key: value.clone() for key, value in layers.state_dict().items()}
    ours = {name: ported(api, layer, weights, name) for name, layer in layers.items()}
    x = torch.tensor(np.array(draw(0, shape)), requires_grad=True)
    y = wire(layers, x, partial(torch.nn.functional.leaky_relu, negative_slope=0.1))
    dy = draw(1, y.shape)
    y.backward(torch.tensor(np.array(dy)))

    def model(params, x):
        calls = {name: partial(call, params[name]) for name, (_, call) in ours.items()}
        y = wire(calls, jnp.moveaxis(x, 1, -1), partial(jax.nn.leaky_relu, negative_slope=0.1))
        return jnp.moveaxis(y, -1, 1)

    @jax.jit
    def step(params, x):
        y, pull = jax.vjp(model, params, x)
        return y, *pull(dy)

    grads = {}
    for name, layer in layers.items():
        theirs = layer.state_dict() | {key: p.grad for key, p in layer.named_parameters()}
        grads[name] = ported(api, layer, theirs, "")[0]
    results = step({name: params for name, (params, _) in ours.items()}, draw(0, shape))
    assert_close(results, (y.detach().numpy(), grads, x.grad.numpy()))


LAYERS = {
    "linear": (lambda nn: nn.Linear(4, 3), (5, 4)),
    "grouped": (lambda nn: nn.Conv1d(4, 6, 3, groups=2, bias=False), (2, 4, 7)),
    "2-D": (lambda nn: nn.Conv2d(4, 1, (3, 2), stride=2), (2, 4, 7, 6)),
    "transposed": (lambda nn: nn.ConvTranspose1d(4, 3, 4, stride=2, padding=1), (2, 4, 5)),
    "square transposed": (lambda nn: nn.ConvTranspose2d(4, 4, (2, 3)), (2, 4, 3, 3)),
}


def wrapped(torch, layer, spelling, kind, **options):
    utils = torch.nn.utils if spelling == "old" else torch.nn.utils.parametrizations
    layer = getattr(utils, kind)(layer, **options)
    with torch.no_grad():
        for parameter in layer.parameters():  # so that the scale is no longer the kernel's length
            parameter.mul_(torch.rand_like(parameter) + 0.5)
    return layer


@pytest.mark.pairwise
@pytest.mark.parametrize("api", ["linen", "nnx"])
@pytest.mark.parametrize("spelling", ["old", "new"])
@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("dim", [0, 1, None])
def test_weight_norm(torch, api, spelling, name, dim):
    make, shape = LAYERS[name]
    layer = wrapped(torch, make(torch.nn), spelling, "weight_norm", dim=dim)
    assert_matches(torch, api, torch.nn.ModuleDict({"0": layer}), shape)


@pytest.mark.pairwise
@pytest.mark.parametrize("api", ["linen", "nnx"])
@pytest.mark.parametrize("spelling", ["old", "new"])
@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("dim", [0, 1, None])
@pytest.mark.parametrize("training", [True, False])
def test_spectral_norm(torch, api, spelling, name, dim, training):
    make, shape = LAYERS[name]
    layer = wrapped(torch, make(torch.nn), spelling, "spectral_norm", dim=dim)
    layer(torch.zeros(shape))  # one step, so the iteration is far from converged
    layer.ambiguous_dim = dim if "transposed" in name else None  # two axes have one size
    assert_matches(torch, api, torch.nn.ModuleDict({"0": layer}).train(training), shape)


def test_a_hifi_gan_block(torch):
    conv = partial(torch.nn.Conv1d, 4, 4, 3)
    plain = {"up": torch.nn.ConvTranspose1d(8, 4, 8, stride=4, padding=2)}
    for d in (1, 3, 5):
        plain |= {f"a{d}": conv(dilation=d, padding=d), f"b{d}": conv(padding=1)}
    layers = {name: wrapped(torch, layer, "old", "weight_norm") for name, layer in plain.items()}

    def block(layers, x, activation):
        x = layers["up"](activation(x))
        for d in (1, 3, 5):
            x = x + layers[f"b{d}"](activation(layers[f"a{d}"](activation(x))))
        return x

    assert_matches(torch, "nnx", torch.nn.ModuleDict(layers), (2, 8, 6), block)


def test_a_spectrally_normalized_discriminator(torch):
    plain = [torch.nn.Conv2d(a, b, 4, stride=2, padding=1) for a, b in [(3, 8), (8, 16), (16, 1)]]
    layers = {
        str(i): wrapped(torch, layer, "old", "spectral_norm") for i, layer in enumerate(plain)
    }

    def discriminator(layers, x, activation):
        return layers["2"](activation(layers["1"](activation(layers["0"](x)))))

    assert_matches(torch, "linen", torch.nn.ModuleDict(layers), (2, 3, 16, 16), discriminator)


@pytest.mark.slow
def test_the_positional_convolution_of_wav2vec2(torch):
    from huggingface_hub import hf_hub_download
    from safetensors import safe_open

    prefix = "wav2vec2.encoder.pos_conv_embed.conv."
    layer = torch.nn.utils.weight_norm(torch.nn.Conv1d(768, 768, 128, padding=64, groups=16), dim=2)
    with safe_open(
        hf_hub_download("facebook/wav2vec2-base-960h", "model.safetensors"), "pt"
    ) as file:
        assert porting.torch.wrapper(file, prefix)[0]["feature_axes"] == -3
        layer.load_state_dict({key: file.get_tensor(prefix + key) for key in layer.state_dict()})
    assert_matches(torch, "linen", torch.nn.ModuleDict({"0": layer}), (1, 768, 20))


V, G = np.ones((3, 2, 5), "float32"), np.ones((3, 1, 1), "float32")


@pytest.mark.parametrize(
    ("weights", "error", "message"),
    [
        ({"weight": V}, KeyError, "none of.*up.weight_g"),
        ({"weight_v": V}, KeyError, r"lacks \['up.weight_g"),
        ({"weight_v": V, "weight_g": G[:2]}, ValueError, "'up.weight_g' has shape"),
        ({"weight_v": V, "weight_g": G, "bias": np.ones(2)}, ValueError, "transposed=True"),
        ({"weight_orig": V, "weight_u": np.ones(2)}, KeyError, r"lacks \['up.weight_v"),
        ({"weight_orig": V, "weight_u": np.ones(7), "weight_v": G}, ValueError, "do not fit"),
        ({"weight_v": V, "weight_g": G, "weight_mask": V}, ValueError, "up.weight_mask"),
    ],
)
def test_a_bad_checkpoint_names_the_key(weights, error, message):
    with pytest.raises(error, match=message):
        porting.torch.wrapper({f"up.{key}": value for key, value in weights.items()}, "up")


@pytest.mark.parametrize("bias", [{}, {"bias": np.ones(3)}])
@pytest.mark.parametrize("key", ["weight_g", "weight_u", "parametrizations.weight.original0"])
def test_variables_points_here(key, bias):
    with pytest.raises((KeyError, ValueError), match=r"porting\.torch\.wrapper"):
        porting.torch.variables({key: G, "weight_orig": V} | bias)


def test_the_variables_of_the_other_wrapper_are_refused():
    _, variables = porting.torch.wrapper({"weight_v": V, "weight_g": G})
    layer = jaxnorm.nnx.SpectralNorm(nnx.Conv(2, 3, 5, rngs=nnx.Rngs(0)), rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match=r"SpectralNorm.*layer_instance/kernel/scale"):
        nnx.update(layer, variables["params"])
