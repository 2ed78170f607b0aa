"""What is lowered for CUDA and TPU, which needs neither, and what the GPU backend refuses."""

import subprocess
import sys
from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest

import jaxnorm
from jaxnorm._backends.gpu.tiles import MAX_WIDTH, Tiles

SUPPORTED = jax.__version_info__ >= (0, 11, 2)
with_kernels = pytest.mark.skipif(not SUPPORTED, reason="needs jax 0.11.2")


def training(layer, x, p, **options):
    return layer(x, p, p, jaxnorm.init_stats(p.shape), training=True, **options)[0]


LAYERS = {
    "layer": lambda x, p: jaxnorm.layer_norm(x, p, p),
    "rms": jaxnorm.rms_norm,
    "add_layer": lambda x, p: sum(jaxnorm.add_layer_norm(x, x * x, p, p)),
    "add_rms": lambda x, p: sum(jaxnorm.add_rms_norm(x, x * x, p)),
    "masked": lambda x, p: jaxnorm.layer_norm(x, p, mask=x > 0),
    "batch": partial(training, jaxnorm.batch_norm, activation="relu"),
    "renorm": partial(training, jaxnorm.batch_renorm, rmax=3, dmax=5),
    "group": partial(jaxnorm.group_norm, num_groups=4, activation="silu"),
    "instance": jaxnorm.instance_norm,
    "lrn": lambda x, p: jaxnorm.local_response_norm(x * p),
    "weights": lambda x, p: jaxnorm.standardize_weights(jaxnorm.weight_norm(x, p)),
    "lengths": lambda x, p: jaxnorm.l2_normalize(jaxnorm.spectral_norm(x, p)[0]),
    "moments": lambda x, p: jaxnorm.standardize(
        x, jaxnorm.update_moments(jaxnorm.init_moments(p), x)
    ),
}


def lower(layer, platform, shape=(4, 5, 64), dtype="bfloat16"):
    """The text of the layer's program, with its gradient."""
    step = jax.value_and_grad(lambda x, p: layer(x, p).astype("float32").sum(), (0, 1))
    x, p = jax.ShapeDtypeStruct(shape, dtype), jax.ShapeDtypeStruct(shape[-1:], "float32")
    return jax.jit(step).trace(x, p).lower(lowering_platforms=(platform,)).as_text()


def count_kernels(text):
    return text.count("custom_call @mosaic_gpu")


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("name", LAYERS)
def test_every_layer_lowers_to_plain_xla(name, platform):
    text = lower(LAYERS[name], platform)
    assert ("stablehlo.sqrt" if name == "moments" else "stablehlo.rsqrt") in text
    assert "custom_call" not in text


@with_kernels
@pytest.mark.parametrize(
    ("name", "shape", "dtype"),
    [
        ("layer", (3, 2), "float16"),
        ("rms", (100, 33), "float32"),
        ("add_rms", (4, 5, 768), "bfloat16"),
        ("layer", (1001, 1100), "bfloat16"),
        ("add_layer", (1001, 4100), "float16"),
    ],
)
def test_the_kernels_lower_for_cuda(name, shape, dtype):
    with jaxnorm.use_backend("gpu"):
        assert count_kernels(lower(LAYERS[name], "cuda", shape, dtype)) == 2


@with_kernels
def test_shard_map_keeps_the_kernels():
    mesh = jax.make_mesh((1,), ("i",), (jax.sharding.AxisType.Auto,))
    specs = dict(in_specs=(jax.P("i"), jax.P()), out_specs=jax.P("i"))
    with jaxnorm.use_backend("gpu"):
        assert (
            count_kernels(lower(jax.shard_map(jaxnorm.rms_norm, mesh=mesh, **specs), "cuda")) == 2
        )


@with_kernels
def test_single_narrow_rows_need_a_shared_scale():
    with jaxnorm.use_backend("gpu"):
        assert count_kernels(lower(jax.vmap(jaxnorm.rms_norm, (0, None)), "cuda", (4, 64))) == 2
        apart = jax.vmap(lambda x, p: jaxnorm.rms_norm(x, p * x), (0, None))
        assert count_kernels(lower(apart, "cuda", (4, 64))) == 0


def ada_ln(x, p):
    return jaxnorm.layer_norm(x, 1 + x[:, :1] * p, x[:, :1])


@with_kernels
@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        pytest.param(partial(jaxnorm.rms_norm, scale_offset=1), (2, 64, 2304), id="Gemma"),
        pytest.param(partial(jaxnorm.rms_norm, cast_before_scale=True), (2, 64, 4096), id="Llama"),
        pytest.param(jaxnorm.rms_norm, (2, 64, 8, 64), id="QK norm of 64"),
        pytest.param(jaxnorm.layer_norm, (2, 64, 8, 128), id="QK norm of 128"),
        pytest.param(ada_ln, (4, 256, 1152), id="adaLN"),
        pytest.param(ada_ln, (4, 3, 384), id="adaLN of three rows"),
        pytest.param(ada_ln, (4, 1, 128), id="adaLN of one row"),
        pytest.param(lambda x, p: jaxnorm.rms_norm(x, x * p), (1, 5, 256), id="a scale a token"),
    ],
)
@pytest.mark.pairwise(most=4)
def test_the_calls_of_todays_models_reach_the_kernels(layer, shape):
    with jaxnorm.use_backend("gpu"):
        assert count_kernels(lower(layer, "cuda", shape)) == 2


@pytest.mark.parametrize("itemsize", [2, 4])
@pytest.mark.parametrize("rows", [1, 1000])
def test_tiles_cover_every_width_with_aligned_loads(rows, itemsize):
    for width in range(2, MAX_WIDTH + 1):
        tiles = Tiles(1, rows, width, itemsize)
        (start, whole), (last, length) = tiles.spans[0], tiles.spans[-1]
        assert start == 0 and 0 <= last <= whole and last + length == width
        assert last % tiles.vector == whole % (tiles.team * tiles.vector) == 0
        assert tiles.height <= rows or width < 128
        assert tiles.vector * itemsize == 16 or width % 8 or rows == 1


@pytest.mark.parametrize("shared", [99 * 1024, 227 * 1024])
def test_backward_blocks_fill_the_card_and_fit_its_shared_memory(shared):
    for width in range(128, MAX_WIDTH + 1, 128):
        tiles = Tiles(1, 2**20, width, 2)
        each, left_over = divmod(tiles.backward_blocks(100, shared, sums=2), 100)
        assert each >= 1 and not left_over
        assert each * 2 * 4 * tiles.height * width <= shared


def test_partial_sums_are_a_twentieth_of_a_small_inputs_traffic():
    rows = 10_000
    blocks = Tiles(1, rows, 128, 2).backward_blocks(100, 227 * 1024, sums=2)
    assert 0.04 < blocks * 2 * 2 * 4 / (5 * rows * 2) < 0.06


@with_kernels
@pytest.mark.parametrize(
    ("layer", "shape", "reason"),
    [
        (LAYERS["masked"], (4, 64), "no mask"),
        (LAYERS["layer"], (4, 1), "rows of 2 to 8192 values, not 1"),
        (LAYERS["layer"], (4, 8193), "rows of 2 to 8192 values, not 8193"),
        (LAYERS["layer"], (2**31, 2), "32 bits"),
        (partial(jaxnorm.rms_norm, dtype="float8_e5m2"), (4, 64), "not float8_e5m2"),
        (partial(jaxnorm.layer_norm, reduction_axes=0), (4, 64), "over the last axes"),
        (
            lambda x, p: jax.pmap(partial(jaxnorm.rms_norm, axis_name="i"), "i")(x),
            (1, 4, 64),
            "moments",
        ),
        (lambda x, p: jaxnorm.rms_norm(x, skip=x), (4, 64), "no skip"),
        (partial(jaxnorm.rms_norm, activation="relu"), (4, 64), "lack the activation 'relu'"),
        *((LAYERS[n], (4, 5, 64), "only layer") for n in ("batch", "group", "instance", "lrn")),
    ],
)
def test_refusals(layer, shape, reason):
    refusal = pytest.raises(ValueError, match=f"'gpu' backend cannot serve.*{reason}")
    with jaxnorm.use_backend("gpu"), refusal:
        lower(layer, "cuda", shape)


@with_kernels
@pytest.mark.parametrize("platform", ["cpu", "tpu"])
def test_other_platforms_are_refused(platform):
    with jaxnorm.use_backend("gpu"), pytest.raises(ValueError, match=f"NVIDIA GPU.*{platform}"):
        lower(jaxnorm.rms_norm, platform)


@with_kernels
def test_an_older_card_is_refused(monkeypatch):
    monkeypatch.setattr(jax, "local_devices", lambda: [SimpleNamespace(compute_capability="8.6")])
    with jaxnorm.use_backend("gpu"), pytest.raises(ValueError, match=r"this card has 8\.6"):
        jax.eval_shape(jaxnorm.layer_norm, jax.ShapeDtypeStruct((86, 64), "float32"))


@with_kernels
def test_a_card_with_too_little_shared_memory_is_refused(monkeypatch):
    monkeypatch.setattr("jaxnorm._backends.gpu.card.shared_memory", lambda: 48 * 1024)
    with jaxnorm.use_backend("gpu"), pytest.raises(ValueError, match="too little shared memory"):
        jax.eval_shape(jaxnorm.layer_norm, jax.ShapeDtypeStruct((87, 8192), "float32"))


@pytest.mark.skipif(SUPPORTED, reason="needs a jax older than 0.11.2")
def test_an_older_jax_is_refused():
    with jaxnorm.use_backend("gpu"), pytest.raises(ValueError, match=r"jax 0\.11\.2 or later"):
        jaxnorm.layer_norm(jnp.ones((4, 64)))


def test_auto_does_not_import_pallas():
    script = """
import sys, jax, jaxnorm
x = jax.ShapeDtypeStruct((512, 768), "float32")
jax.jit(jaxnorm.layer_norm).trace(x).lower(lowering_platforms=("cuda",))
assert "jaxnorm._backends.gpu" in sys.modules
assert "jax.experimental.pallas" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
