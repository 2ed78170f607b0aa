"""On drawn shapes, options, dtypes and masks, our layers and Flax's agree."""

import dataclasses
import inspect
import math
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from module_support import DROP_INS, FLAX, OURS, Layer, assert_same_types, both_apis
from support import TOLERANCE, assert_close, draw

pytestmark = pytest.mark.pairwise(most=3)

drop_ins = pytest.mark.parametrize("name", DROP_INS)


def fixed_draw(seed):
    """An initializer that is far quicker to compile than a random one."""
    return lambda key, shape, dtype: draw(seed, shape, dtype)


def draw_case(api, name, seed):
    """The input's shape, NNX's `num_features`, the options, and the mask if there is one."""
    rng = random.Random(f"{api} {name} {seed}")
    rank = rng.randint(3 if name == "InstanceNorm" else 2, 4)
    shape = (*(rng.randint(4, 6) for _ in range(rank - 1)), rng.choice([8, 12]))

    def axes(among, most):
        chosen = [a - rng.choice([0, rank]) for a in rng.sample(among, rng.randint(1, most))]
        return chosen[0] if len(chosen) == 1 else tuple(chosen)

    options = {
        "epsilon": rng.choice([1e-5, 0.1]),
        "use_scale": rng.random() < 0.8,
        "scale_init": fixed_draw(1),
        "use_fast_variance": rng.random() < 0.5,
    }
    if name != "RMSNorm":
        options |= {"use_bias": rng.random() < 0.8, "bias_init": fixed_draw(2)}
    features = -1
    if name == "BatchNorm":
        # Flax's NNX layer cannot train with several feature axes.
        features = axes(range(rank), rank - 1 if api == "linen" else 1)
        options |= {"axis": features, "momentum": rng.choice([0.0, 0.6, 0.99])}
    elif name == "InstanceNorm":
        features = options["feature_axes"] = axes(range(1, rank), rank - 2)
    elif name == "GroupNorm":
        options |= rng.choice([{"num_groups": 2}, {"num_groups": None, "group_size": 4}])
        if api == "linen":  # Flax's NNX layer is wrong on other axes
            options["reduction_axes"] = rng.choice([None, (-1,), (0, rank - 1)])
    else:
        features = options["feature_axes"] = axes(range(rank), 2)
        options["reduction_axes"] = rng.choice([features, axes(range(rank), rank)])
    # Along any axis, at most one value in three is padding, so Flax never divides by zero.
    mask = (np.indices(shape).sum(0) + seed) % 3 > 0 if rng.random() < 0.5 else None
    return shape, math.prod(shape[a] for a in np.atleast_1d(features)), options, mask


def observe(layer, x, dy, mask, evaluate):
    """The first variables, and the output, the state and the gradients of a step from them."""
    first = layer.init(x)

    def forward(x, params):
        return layer.apply({**first, "params": params}, x, mask=mask)

    y, pull, after = jax.vjp(forward, x, first.get("params", {}), has_aux=True)
    seen = {"first": first, "y": y, "grads": pull(dy.astype(y.dtype))}
    if evaluate:
        seen["stats"] = after["batch_stats"]
        seen["evaluated"] = layer.apply(after, x, use_running_average=True)[0]
    return seen


@both_apis
@drop_ins
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.pairwise
def test_drawn_cases(api, name, seed):
    shape, features, options, mask = draw_case(api, name, seed)
    dtype = ["float32", "float32", random.Random(api + name).choice(["bfloat16", "float16"])][seed]
    x, dy = draw(seed, shape, dtype, mean=0.5), draw(seed + 10, shape)
    layers = [Layer(api, name, features, library=library, **options) for library in (OURS, FLAX)]

    @jax.jit
    def compare(x, dy):
        return [observe(layer, x, dy, mask, name == "BatchNorm") for layer in layers]

    ours, theirs = compare(x, dy)
    assert_same_types(ours, theirs)
    assert_close(ours.pop("first"), theirs.pop("first"), tolerance=0)
    # Flax's linen layers round two parts of a half-precision dx apart, and then their sum.
    (dx, ours["grads"]), (flax_dx, theirs["grads"]) = ours["grads"], theirs["grads"]
    assert_close(dx, flax_dx, 2 * TOLERANCE[dtype])
    assert_close(ours, theirs, floor=1.0)


@both_apis
@drop_ins
def test_the_same_key_gives_the_same_variables(api, name):
    normal = jax.nn.initializers.normal(1.0)
    options = {"scale_init": normal} | ({} if name == "RMSNorm" else {"bias_init": normal})
    options |= {"num_groups": 2} if name == "GroupNorm" else {}
    x = draw(0, (3, 5, 4))
    ours, theirs = (Layer(api, name, 4, library=c, **options).init(x) for c in (OURS, FLAX))
    assert_close(ours, theirs, tolerance=0)


@both_apis
@drop_ins
def test_output_and_variable_dtypes(api, name):
    rng = random.Random(api + name)
    for _ in range(10):
        x_dtype = rng.choice(["float32", "bfloat16", "float16", "int32", "uint8", "bool"])
        options = {
            "dtype": rng.choice([None, None, jnp.bfloat16, jnp.float32]),
            "param_dtype": rng.choice([jnp.float32, jnp.bfloat16, jnp.float16]),
            "use_scale": rng.random() < 0.7,
            **({"num_groups": 2} if name == "GroupNorm" else {}),
            **({"use_bias": rng.random() < 0.5} if name != "RMSNorm" else {}),
        }
        x = jax.ShapeDtypeStruct((2, 3, 4), x_dtype)
        layers = [Layer(api, name, 4, library=library, **options) for library in (OURS, FLAX)]
        assert_same_types(*(jax.eval_shape(layer.run, x) for layer in layers))


@both_apis
@drop_ins
def test_integer_and_complex_input(api, name):
    real = draw(0, (3, 5, 4), spread=3.0)
    options = {"num_groups": 2} if name == "GroupNorm" else {}

    def outputs(library):
        def run(x, **more):
            return Layer(api, name, 4, library=library, **options, **more).run(x)

        def complex_loss(x):
            y, variables = run(x)
            return jnp.sum(y.real * real + y.imag * real**2), (y, variables)

        seen = [run(real.astype("int32"))]
        if (api, name) != ("nnx", "BatchNorm"):  # Flax's drops the mean's imaginary part
            seen += [jax.grad(complex_loss, has_aux=True)(real + 1j * draw(1, real.shape))]
            seen += [run(real, param_dtype=jnp.complex64)[0]]
        return seen

    ours, theirs = jax.jit(lambda: (outputs(OURS), outputs(FLAX)))()
    assert_same_types(ours, theirs)
    ours, theirs = jax.tree.map(
        lambda a: a.view("float32") if a.dtype == "complex64" else a, (ours, theirs)
    )
    assert_close(ours, theirs)


@both_apis
@drop_ins
def test_a_narrow_dtype_rounds_only_the_output(api, name):
    """As in Flax's linen layers. Its NNX layers round the input first."""
    options = {"dtype": jnp.float16} | ({"num_groups": 2} if name == "GroupNorm" else {})
    x = draw(0, (3, 5, 4), spread=1e5)
    expected = Layer("linen", name, library=FLAX, **options).run(x)
    assert_close(Layer(api, name, 4, **options).run(x), expected)


@both_apis
@drop_ins
def test_a_traced_epsilon(api, name):
    options, x = {"num_groups": 2} if name == "GroupNorm" else {}, draw(0, (3, 5, 4))

    def with_gradient(library):
        def loss(epsilon):
            y, _ = Layer(api, name, 4, library=library, epsilon=epsilon, **options).run(x)
            return jnp.sum(y * x)

        return jax.jit(jax.vmap(jax.value_and_grad(loss)))(jnp.array([0.1, 2.0]))

    assert_close(with_gradient(OURS), with_gradient(FLAX))


@both_apis
def test_a_momentum_for_each_feature(api):
    x, momentum = draw(0, (6, 3), mean=2.0), jnp.array([0.0, 0.5, 0.9])
    ours, theirs = (Layer(api, "BatchNorm", 3, library=c, momentum=momentum) for c in (OURS, FLAX))
    assert_close(ours.run(x), theirs.run(x))


@both_apis
def test_instance_norm_with_nothing_to_reduce(api):
    with pytest.raises(ValueError, match="nothing to reduce"):
        Layer(api, "InstanceNorm", 4).run(draw(0, (2, 4)))


def test_nnx_keeps_a_complex_running_mean():
    x = draw(0, (6, 2)) + 1j * draw(1, (6, 2))
    expected = Layer("linen", "BatchNorm", library=FLAX).run(x)
    assert_close(Layer("nnx", "BatchNorm", 2).run(x), expected, TOLERANCE["float32"])


@both_apis
@drop_ins
@pytest.mark.pairwise
def test_signatures_extend_flax_by_keywords_only(api, name):
    ours, theirs = getattr(OURS[api], name), getattr(FLAX[api], name)
    assert issubclass(ours, theirs)
    for method in ("__init__", "__call__"):
        mine, flax = (inspect.signature(getattr(c, method)).parameters for c in (ours, theirs))
        assert [(p.name, p.kind, p.default) for p in mine.values() if p.name in flax] == [
            (p.name, p.kind, p.default) for p in flax.values()
        ]
        assert all(p.kind == p.KEYWORD_ONLY for p in mine.values() if p.name not in flax)


def test_linen_inherits_no_field_that_it_does_not_know():
    """A field that a later Flax adds would be accepted and then ignored."""
    known = {"use_fast_variance", "force_float32_reductions", "parent", "name"}
    for name in DROP_INS:
        fields = {field.name for field in dataclasses.fields(getattr(OURS["linen"], name))}
        assert fields <= known | set(
            inspect.signature(getattr(OURS["nnx"], name).__init__).parameters
        )


@drop_ins
def test_nnx_attributes_and_key_use(name):
    options = {"num_groups": 2} if name == "GroupNorm" else {}
    streams = nnx.Rngs(0), nnx.Rngs(0)
    ours = getattr(OURS["nnx"], name)(4, scale_init=0.5, rngs=streams[0], **options)
    theirs = getattr(nnx, name)(4, rngs=streams[1], **options)
    assert streams[0].default.count[...] == streams[1].default.count[...]
    for attribute, value in vars(theirs).items():
        if not (attribute.startswith("_") or isinstance(value, nnx.Variable)):
            assert getattr(ours, attribute) == value


@drop_ins
def test_partitioning_metadata(name):
    options = {"num_groups": 2} if name == "GroupNorm" else {}
    mode = {"use_running_average": False} if name == "BatchNorm" else {}
    ones, x = jax.nn.initializers.ones, jnp.ones((2, 3, 4))

    def specs(library):
        boxed = getattr(library["linen"], name)(
            scale_init=nn.with_partitioning(ones, ("model",)), **options, **mode
        )
        variables = jax.eval_shape(boxed.init, jax.random.key(0), x)
        jax.eval_shape(lambda v: boxed.apply(v, x, mutable=True), variables)
        layer = getattr(library["nnx"], name)(
            4,
            scale_init=nnx.with_partitioning(ones, ("model",)),
            scale_metadata={"tag": "gain"},
            rngs=nnx.Rngs(0),
            **options,
        )
        return nn.get_partition_spec(variables), layer.scale.get_metadata(), layer.scale.sharding

    with jax.set_mesh(
        jax.make_mesh((min(2, jax.device_count()),), ("model",), (jax.sharding.AxisType.Auto,))
    ):
        ours, theirs = specs(OURS), specs(FLAX)
    assert ours == theirs
    assert ours[0]["params"]["scale"] == ours[2].spec == jax.P("model")


def test_custom_promote_dtype():
    def promote(arrays, dtype):
        return tuple(None if a is None else jnp.round(a).astype("float16") for a in arrays)

    x, options = draw(0, (6, 4), spread=3.0), {"promote_dtype": promote}
    for name in ("LayerNorm", "BatchNorm"):
        ours, theirs = (Layer("nnx", name, 4, library=c, **options).run(x) for c in (OURS, FLAX))
        assert_same_types(ours, theirs)
        assert_close(ours, theirs)
