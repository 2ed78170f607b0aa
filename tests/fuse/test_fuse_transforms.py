"""`fuse` inside and outside JAX's transforms, and what passes through it."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from fuse_support import assert_same, found
from jax import P, lax
from jax.extend.core import Primitive
from spellings import NORMS, mean, rms, standard
from support import assert_close, draw

import jaxnorm
import jaxnorm.nnx

X, W, KEY = draw(0, (4, 8, 8), mean=0.3), draw(1, 8), jax.random.key(0)
ARGS = X, W, draw(2, 8), draw(3, X.shape)
on_devices = pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")


def block(x, w):
    return jnp.sin(standard(x) * w)


def one_device_map(x, w):
    mesh = jax.make_mesh((1,), ("i",), (jax.sharding.AxisType.Auto,), devices=jax.devices()[:1])
    return jax.shard_map(block, mesh=mesh, in_specs=(P("i"), P()), out_specs=P("i"))(x, w)


HIGHER_ORDER = {
    "jit": jax.jit(block),
    "scan": lambda x, w: lax.scan(lambda x, _: (block(x, w), x), x, length=2),
    "cond": lambda x, w: lax.cond(w[0] > 0, block, lambda x, w: x, x, w),
    "remat": jax.checkpoint(block, policy=jax.checkpoint_policies.dots_saveable),
    "shard_map": one_device_map,
    "vmap": jax.vmap(block, (1, None)),
    "nested": lambda x, w: lax.map(jax.checkpoint(jax.jit(partial(block, w=w))), x),
}


@pytest.mark.parametrize("name", HIGHER_ORDER)
@pytest.mark.pairwise(most=4)
def test_it_reaches_into(name):
    function = HIGHER_ORDER[name]
    assert [row[1:] for row in found(function, X, W)] == [["scale"]]
    assert len(jaxnorm.explain(jaxnorm.fuse(function), X, W)) == 1
    assert_same(function, X, W)


def test_it_reaches_into_both_parts_of_a_while_loop():
    def function(x, w):
        def go_on(state):
            return (state[0] < 3) & (rms(state[1]).max() > 0)

        return lax.while_loop(go_on, lambda state: (state[0] + 1, block(state[1], w)), (0, x))

    assert len(jaxnorm.explain(jaxnorm.fuse(function), X, W)) == 2
    assert_close(jaxnorm.fuse(function)(X, W), function(X, W), floor=1)


def test_a_jitted_body_is_not_traced_again():
    fused = jaxnorm.fuse(jax.jit(block))
    first, second = (jax.make_jaxpr(fused)(X, W).eqns[0].params["jaxpr"] for _ in range(2))
    assert first is second


def summed(function):
    return lambda *args: sum(jnp.sin(a).sum() for a in jax.tree.leaves(function(*args)))


AROUND = {
    "jvp": lambda f: lambda *args: jax.jvp(f, args, args[::-1][:1] + args[1:3] + args[:1]),
    "second derivative": lambda f: jax.grad(lambda *a: jnp.sum(jax.grad(summed(f))(*a) ** 2)),
    "forward over reverse": lambda f: (
        lambda x, *a: jax.jvp(lambda x: jax.grad(summed(f))(x, *a), [x], [x**2])
    ),
    "vmap": lambda f: (
        lambda x, *a: jax.vmap(lambda x: jax.grad(summed(f))(x, *a))(jnp.stack([x, x**2]))
    ),
}


@pytest.mark.pairwise(most=4)
@pytest.mark.parametrize("transform", AROUND)
@pytest.mark.parametrize("name", ["statistics in the loss", "add before", "where"])
def test_a_transform_around_it(name, transform):
    function, around = NORMS[name][0], AROUND[transform]
    got, expected = (jax.jit(around(f))(*ARGS) for f in (jaxnorm.fuse(function), function))
    assert_close(got, expected, floor=1)


def test_the_warning_names_grad_even_where_that_hides_the_norm():
    gradient = jax.grad(lambda x: jnp.sin(jax.nn.standardize(x)).sum())
    with pytest.warns(UserWarning, match="put fuse inside grad"):
        jax.eval_shape(jaxnorm.fuse(gradient), jnp.ones((4, 8)))


def test_around_grad_nothing_is_fused_and_it_warns():
    step = jax.grad(summed(HIGHER_ORDER["scan"]))
    for function in (step, jax.grad(summed(block))):
        with pytest.warns(UserWarning, match="inside grad") as caught:
            assert_close(jaxnorm.fuse(function)(X, W), function(X, W))
        assert caught[0].filename == __file__


def test_with_no_norm_it_warns():
    with pytest.warns(UserWarning, match="Batch norm in evaluation"):
        assert jaxnorm.fuse(lambda x: jnp.linalg.norm(x) + 1)(jnp.array([3.0, 4.0])) == 6


def flax_batch_norm(x, w, **options):
    variables = {"params": {"scale": w, "bias": w}, "batch_stats": {"mean": w, "var": w}}
    layer = nn.BatchNorm(False, momentum=0.5, **options)
    return layer.apply(variables, x, mutable=["batch_stats"])


@on_devices
@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize(
    "options", [{}, {"use_fast_variance": False}, {"axis_index_groups": [[0, 1], [2, 3]]}]
)
@pytest.mark.pairwise(most=2)
def test_statistics_across_shards(options, inside):
    layer = partial(flax_batch_norm, axis_name="i", **options)
    has_groups = "axis_index_groups" in options
    mapped = partial(
        jax.shard_map,
        mesh=jax.make_mesh((4,), ("i",), (jax.sharding.AxisType.Auto,)),
        in_specs=(P("i"), P()),
        out_specs=(P("i"), P("i") if has_groups else P()),
        check_vma=not has_groups,
    )
    assert found(mapped(layer), X, W) == [["batch_norm", "scale", "bias"]]
    assert_same(mapped(layer), X, W, fused=mapped(jaxnorm.fuse(layer)) if inside else None)


@pytest.mark.parametrize("inside", [False, True])
def test_statistics_across_a_named_vmap(inside):
    layer = partial(flax_batch_norm, axis_name="i")
    mapped = partial(jax.vmap, in_axes=(0, None), out_axes=(0, None), axis_name="i")
    assert found(mapped(layer), X, W) == [["batch_norm", "scale", "bias"]]
    assert_same(mapped(layer), X, W, fused=mapped(jaxnorm.fuse(layer)) if inside else None)


@on_devices
def test_a_mean_of_masked_means_is_not_the_mean():
    def layer(x):
        m, squares = (lax.pmean(mean(a, 0, where=x[:, :1] > 0), "i") for a in (x, x * x))
        return (x - m) * lax.rsqrt(squares - m * m)

    mesh = jax.make_mesh((4,), ("i",), (jax.sharding.AxisType.Auto,))
    function = jax.shard_map(layer, mesh=mesh, in_specs=P("i"), out_specs=P("i"))
    assert [row.status for row in jaxnorm.audit(function, X).rows] == ["kept"]


@on_devices
@pytest.mark.pairwise(most=4)
@pytest.mark.parametrize("spec", [P("a"), P("a", "b"), P(None, None, "b")], ids=str)
@pytest.mark.parametrize(
    "name", ["var", "add before", "statistics in the loss", "transposed", "for each example"]
)
def test_an_explicit_mesh(name, spec):
    function, *expected = NORMS[name]
    if name == "for each example":
        function = lambda x, w, b, z: standard(x) * (1 + mean(z, 1)) + b  # noqa: E731
    with jax.set_mesh(jax.make_mesh((2, 2), ("a", "b"))):
        args = [jax.device_put(a, spec if a.ndim == 3 else P()) for a in ARGS]
        assert found(function, *args) == expected
        got, want = (jax.jit(f)(*args) for f in (jaxnorm.fuse(function), function))
        assert jax.tree.map(jax.typeof, got) == jax.tree.map(jax.typeof, want)
        grads = [
            jax.jit(jax.grad(summed(f), (0, 1)))(*args) for f in (jaxnorm.fuse(function), function)
        ]
        assert_close((got, grads[0]), (want, grads[1]), floor=1)


@on_devices
def test_a_sharding_constraint_inside_a_norm_still_holds():
    mesh = jax.make_mesh((4,), ("i",), (jax.sharding.AxisType.Auto,))
    split = jax.NamedSharding(mesh, P(None, "i"))

    def function(x, w):
        return lax.with_sharding_constraint(rms(x), split) * w

    assert found(function, X, W) == [["rms_norm", "scale"]]
    y = jax.jit(jaxnorm.fuse(function))(X, W)
    assert y.sharding.is_equivalent_to(split, 3)
    assert_close(y, rms(X) * W)


def test_effects_keep_their_order():
    def function(x, w):
        log, store = partial(jax.debug.callback, seen.append, ordered=True), jax.new_ref(w)
        log(x[0, 0, 0])
        var = mean(x * x)
        log(var[0, 0, 0])
        store[...] *= var[0, 0]
        y = x * lax.rsqrt(var + 1e-3) * store[...]
        log(y[0, 0, 0])
        return y

    seen = []
    assert found(function, X, W) == [["rms_norm", "scale"]] and not seen
    results = [jax.jit(f)(X, W) for f in (jaxnorm.fuse(function), function)]
    jax.effects_barrier()
    assert_close((results[0], seen[:3]), (results[1], seen[3:]))


def test_what_is_no_array_and_an_unknown_primitive_pass_through():
    strange = Primitive("strange")
    strange.def_impl(lambda x: 2 * x)
    strange.def_abstract_eval(lambda x: x)

    def function(x, *, train, name):
        return {"y": strange.bind(rms(x)) if train else x, "name": name, "steps": 3}

    result = jaxnorm.fuse(function)(np.asarray(X), train=True, name="first")
    assert (result["name"], result["steps"]) == ("first", 3) and type(result["steps"]) is int
    assert_close(result["y"], 2 * rms(X))


def test_bad_input():
    with pytest.raises(TypeError, match="must be a function"):
        jaxnorm.fuse(X)
    with pytest.raises(jax.errors.TracerBoolConversionError):
        jaxnorm.fuse(lambda x: rms(x) if x.sum() > 0 else x)(X)


def test_a_deep_program_of_large_shapes():
    def function(x):
        for _ in range(400):
            x = x + jnp.sin(rms(x))
        return x

    report = jaxnorm.audit(function, jax.ShapeDtypeStruct((2**20, 2**16), "float32"))
    assert str(report).endswith("\n400 of 400 fused") and len(str(report).splitlines()) == 4


class Model(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.norm, self.dropout = nnx.BatchNorm(8, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        self.sow(nnx.Intermediate, "seen", x.sum())
        return self.dropout(nnx.relu(self.norm(x)))


def test_nnx_updates_survive():
    def loss(model, x):
        return jnp.sin(model(x)).sum()

    ours, theirs = Model(), Model()
    assert [row.neighbours for row in jaxnorm.nnx.audit(loss, ours, X).rows] == [
        ("scale", "bias", "relu")
    ]
    steps = (nnx.jit(nnx.value_and_grad(f)) for f in (jaxnorm.nnx.fuse(loss), loss))
    assert_close(
        *(step(model, X) for step, model in zip(steps, (ours, theirs), strict=True)), floor=1
    )
    assert_close(jaxnorm.nnx.fuse(ours.__call__)(X), theirs(X), floor=1)
    assert_close(jaxnorm.nnx.fuse(ours)(X), theirs(X), floor=1)
    assert_close(*(nnx.state(model, nnx.Not(nnx.RngKey)) for model in (ours, theirs)), floor=1)
