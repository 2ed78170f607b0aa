"""Results on several devices equal those on one, and the batch is never gathered."""

import ast
import functools
import os
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType
from plain import FAMILY, LIMITS, OURS, PLAIN, STATS, inputs, value_and_grads
from support import assert_close, draw, with_grads

import jaxnorm

pytestmark = [
    pytest.mark.pairwise(most=2),
    pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices"),
]
both_meshes = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)


def make_mesh(kind=AxisType.Auto, devices=4):
    return jax.make_mesh((devices,), ("i",), (kind,), devices=jax.devices()[:devices])


def place(mesh, arrays, specs):
    return jax.device_put(arrays, jax.tree.map(partial(jax.NamedSharding, mesh), specs))


def compile_and_run(function, *args):
    """The result, and how often each collective and the kernels occur in the program."""
    compiled = jax.jit(function).lower(*args).compile()
    pattern = (
        r' (all-reduce|all-gather|all-to-all|collective-permute)(?:-start)?\(|target="(jaxnorm)"'
    )
    found = ["".join(match) for match in re.findall(pattern, compiled.as_text())]
    return compiled(*args), {name: found.count(name) for name in found}


@functools.cache
def on_one_device(name):
    return jax.device_get(jax.jit(value_and_grads(PLAIN[name]))(*inputs()))


@pytest.mark.parametrize("name", OURS)
@both_meshes
@pytest.mark.parametrize("split", ["batch", "features"])
@pytest.mark.pairwise
def test_sharded_under_jit(name, kind, split, kernels):
    mesh, want = make_mesh(kind), on_one_device(name)
    specs = (P("i"), P(), P()) if split == "batch" else (P(None, None, "i"), P("i"), P("i"))
    args = place(mesh, inputs(), specs)
    with jax.set_mesh(mesh):
        actual, found = compile_and_run(value_and_grads(OURS[name]), *args)
    assert_close(actual, want)
    # An explicit mesh shows that each device has whole examples, or whole channels.
    apart = name not in ("batch", "renorm") if split == "batch" else name == "instance"
    assert bool(found.pop("jaxnorm", 0)) == (apart and kind == AxisType.Explicit)
    assert found.keys() <= {"all-reduce", "collective-permute"}
    assert split == "features" or "collective-permute" not in found
    assert actual[1][0].sharding.is_equivalent_to(args[0].sharding, 3)


@pytest.mark.parametrize("name", FAMILY)
@both_meshes
@pytest.mark.parametrize("split", [P("i"), P(None, None, "i")], ids=str)
def test_the_rest_of_the_family_under_jit(name, kind, split):
    mesh, (ours, plain) = make_mesh(kind), FAMILY[name]
    want, args = (
        jax.jit(value_and_grads(plain))(*inputs()),
        place(mesh, inputs(), (split, P(), P())),
    )
    with jax.set_mesh(mesh), jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        actual, found = compile_and_run(value_and_grads(ours), *args)
    assert_close(actual, want)
    assert split != P("i") or found.keys() <= {"all-reduce", "jaxnorm"}


@pytest.mark.parametrize(
    ("kind", "x_spec", "state_spec"),
    [
        (AxisType.Auto, P("i"), P()),
        (AxisType.Auto, P("i"), P("i")),
        (AxisType.Auto, P(None, None, "i"), P("i")),
        (AxisType.Explicit, P("i"), P()),
        (AxisType.Explicit, P("i"), P("i")),
        (AxisType.Explicit, P(None, None, "i"), P()),
    ],
    ids=str,
)
def test_state_keeps_its_sharding(kind, x_spec, state_spec):
    step = partial(jaxnorm.batch_renorm, training=True, **LIMITS)
    mesh, want = make_mesh(kind), step(*inputs(), STATS)
    specs = (x_spec, P(), P(), jaxnorm.RunningStats(state_spec, state_spec, P()))
    args = place(mesh, (*inputs(), STATS), specs)
    for function in (step, jax.jit(step)):
        with jax.set_mesh(mesh):
            y, stats = function(*args)
        assert_close((y, stats), want)
        for new, old in zip(stats, args[3], strict=True):
            assert new.sharding.is_equivalent_to(old.sharding, old.ndim)


@both_meshes
@pytest.mark.parametrize("shape", [(256, 8), (128, 6, 6, 8)], ids=str)
def test_no_example_of_a_large_batch_moves(kind, shape):
    mesh = make_mesh(kind)
    args = place(mesh, inputs(shape=shape), (P("i"), P(), P()))
    with jax.set_mesh(mesh):
        assert compile_and_run(value_and_grads(OURS["batch"]), *args)[1].keys() == {"all-reduce"}


@both_meshes
def test_vmap_over_a_sharded_axis(kind):
    mesh, (x, scale, bias) = make_mesh(kind), inputs()
    args = place(mesh, (x, scale, bias), (P("i"), P(), P()))
    want = on_one_device("layer")
    with jax.set_mesh(mesh):
        step = value_and_grads(jax.vmap(jaxnorm.layer_norm, (0, None, None)))
        actual, found = compile_and_run(step, *args)
    assert_close(actual, want)
    assert found.keys() == {"all-reduce"}


@pytest.mark.parametrize("outer", [P("i", "j"), P(None, "j")], ids=str)
@pytest.mark.parametrize("wrap", [jax.jit, jax.checkpoint], ids=["jit", "remat"])
def test_vmap_around_shards_of_an_explicit_mesh(outer, wrap):
    mesh, args = (
        jax.make_mesh((2, 2), ("i", "j"), (AxisType.Explicit,) * 2),
        inputs(shape=(4, 2, 8)),
    )
    want = jax.jit(value_and_grads(PLAIN["layer"]))(*args)
    step = jax.jit(value_and_grads(jax.vmap(wrap(jaxnorm.layer_norm), (0, None, None))))
    args = place(mesh, args, (outer, P(), P()))
    with jax.set_mesh(mesh):
        assert_close(step(*args), want)


def test_kernels_on_the_shards_of_an_explicit_mesh(kernels):
    """With no mesh in force, eagerly too, and with every kind of operand."""
    mesh, (x, scale, _) = jax.make_mesh((2, 2), ("i", "j"), (AxisType.Explicit,) * 2), inputs()

    def layer(x, scale, bias, skip):
        options = dict(bias=bias, skip=skip, mask=np.arange(3)[:, None] > 0, activation="silu")
        return sum(jaxnorm.add_rms_norm(x, x * x, scale, **options))

    args = (x, scale, x[:, :1], -x)
    want = with_grads(layer, x, *args)
    dy, *args = place(mesh, (x, *args), (P("i"), P("i"), P("j"), P(), P("i")))
    assert_close(layer(*args), want[0])
    assert_close(with_grads(layer, dy, *args), want)
    assert jaxnorm.explain(layer, *args)[0].backend == "cpu"


@pytest.mark.parametrize(
    ("name", "kind", "split"),
    [
        ("batch", AxisType.Auto, P(("i", "j"))),
        *((name, AxisType.Explicit, P(("i", "j"))) for name in OURS),
        *((name, AxisType.Explicit, P("i", None, "j")) for name in ("renorm", "group", "lrn")),
    ],
    ids=str,
)
def test_a_partly_manual_mesh_falls_back(name, kind, split, kernels):
    mesh, want = jax.make_mesh((2, 2), ("i", "j"), (kind,) * 2), on_one_device(name)
    args = place(mesh, inputs(), (split, P(), P()))
    specs = dict(in_specs=(P("i"), P(), P()), out_specs=P("i"), axis_names={"i"})
    sync = dict(axis_name="i") if name in ("batch", "renorm") else {}
    layer = jax.shard_map(partial(OURS[name], **sync), mesh=mesh, **specs)
    with jax.set_mesh(mesh):
        actual, found = compile_and_run(value_and_grads(layer), *args)
    assert_close(actual, want)
    # On an explicit mesh, JAX gathers around a partial shard_map of plain jax.numpy too.
    assert found.keys() == {"all-reduce"} if kind == AxisType.Auto else "jaxnorm" not in found


@pytest.mark.parametrize("name", OURS)
@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.pairwise
def test_shard_map_keeps_kernels_and_parameter_gradients(name, check_vma, kernels):
    sync = dict(axis_name="i") if name in ("batch", "renorm") else {}
    specs = dict(in_specs=(P("i"), P(), P()), out_specs=P("i"), check_vma=check_vma)
    layer = jax.shard_map(partial(OURS[name], **sync), mesh=make_mesh(), **specs)
    actual, found = compile_and_run(value_and_grads(layer), *inputs())
    assert_close(actual, on_one_device(name))
    assert found.keys() == {"all-reduce", "jaxnorm"}


@pytest.mark.parametrize("name", ["layer", "rms", "add_layer", "group", "instance"])
def test_statistics_over_a_split_reduced_axis(name, backend):
    x, params = (
        (P(None, "i"), P()) if name in ("group", "instance") else (P(None, None, "i"), P("i"))
    )
    specs = dict(mesh=make_mesh(), in_specs=(x, params, params), out_specs=x)
    layer, args = (
        jax.shard_map(partial(OURS[name], axis_name="i"), **specs),
        inputs(shape=(2, 8, 8)),
    )
    assert_close(*(jax.jit(value_and_grads(f))(*args) for f in (layer, PLAIN[name])))


@pytest.mark.parametrize("name", ["batch", "renorm"])
@pytest.mark.parametrize("backend", ["cpu", "xla"], indirect=True)
def test_one_collective_each_way(name, backend):
    specs = dict(in_specs=(P("i"), P(), P()), out_specs=P("i"))
    layer = jax.shard_map(partial(OURS[name], axis_name="i"), mesh=make_mesh(), **specs)

    def both_ways(x, scale, bias):
        y, pull = jax.vjp(layer, x, scale, bias)
        return y, pull(jnp.cos(y))

    for function, count in [(layer, 1), (both_ways, 2)]:
        found = compile_and_run(function, *inputs())[1]
        found.pop("jaxnorm", None)
        assert found == {"all-reduce": count}


@pytest.mark.parametrize("how", ["shard_map", "vmap"])
def test_second_derivatives_over_two_mapped_axes(how, kernels, x64):
    shard, both = partial(OURS["renorm"], axis_name=("i", "j")), P(("i", "j"))

    @jax.jit
    def layer(x, scale, bias):
        if how == "shard_map":
            mesh = jax.make_mesh((2, 2), ("i", "j"), (AxisType.Auto,) * 2)
            return jax.shard_map(shard, mesh=mesh, in_specs=(both, P(), P()), out_specs=both)(
                x, scale, bias
            )
        inner = jax.vmap(lambda x: shard(x, scale, bias), axis_name="j")
        return jax.vmap(inner, axis_name="i")(x.reshape(2, 2, 2, 3, 8)).reshape(x.shape)

    def penalty_grads(f):
        return jax.jit(value_and_grads(lambda *args: value_and_grads(f)(*args)[1][0]))(
            *inputs(dtype="float64")
        )

    assert_close(penalty_grads(layer), penalty_grads(PLAIN["renorm"]), 1e-9)


def across(how, function, *stacked):
    """Maps `function` over the leading axis of its arguments, which is named "i"."""
    if how != "shard_map":
        return (
            jax.jit(jax.vmap(function, axis_name="i"))(*stacked)
            if how == "vmap"
            else jax.pmap(function, "i")(*stacked)
        )

    def shard(*args):
        return jax.tree.map(lambda a: a[None], function(*(a[0] for a in args)))

    mesh = make_mesh(devices=len(stacked[0]))
    return jax.jit(jax.shard_map(shard, mesh=mesh, in_specs=P("i"), out_specs=P("i")))(*stacked)


every_map = pytest.mark.parametrize("how", ["shard_map", "pmap", "vmap"])


@every_map
@pytest.mark.parametrize("groups", [None, [[0, 2], [3, 1]], [[1], [0, 2, 3]]], ids=str)
@pytest.mark.parametrize("backend", ["cpu", "xla"], indirect=True)
@pytest.mark.pairwise(most=3)
def test_index_groups(how, groups, backend):
    xs, scale, bias = inputs(shape=(4, 2, 3, 8))

    def step(x, **sync):
        layer = partial(jaxnorm.batch_renorm, training=True, unbiased=True, **LIMITS, **sync)
        y, pull, stats = jax.vjp(lambda x: layer(x, scale, bias, STATS), x, has_aux=True)
        return y, *pull(jnp.cos(y)), stats

    actual = across(how, partial(step, axis_name="i", axis_index_groups=groups), xs)
    for group in groups or [[0, 1, 2, 3]]:
        y, dx, stats = jax.device_get(jax.jit(step)(np.asarray(xs)[group]))
        for i, shard in enumerate(group):
            assert_close(
                jax.tree.map(lambda a, n=shard: np.asarray(a)[n], actual), (y[i], dx[i], stats)
            )


@pytest.mark.parametrize("groups", [[[0, 2], [3, 1]], [[1], [0, 2, 3]]], ids=str)
def test_groups_exchange_only_within_themselves(groups):
    shard = partial(OURS["batch"], axis_name="i", axis_index_groups=groups)
    layer = jax.shard_map(shard, mesh=make_mesh(), in_specs=(P("i"), P(), P()), out_specs=P("i"))
    text = (
        jax.jit(partial(with_grads, lambda x: layer(x, *inputs()[1:])))
        .lower(*[inputs()[0]] * 2)
        .as_text()
    )
    exchanges = re.findall(r"(?:replica_groups|source_target_pairs) = dense<(.*?)>", text)
    parties = [set(party) for exchange in exchanges for party in ast.literal_eval(exchange)]
    assert parties and all(any(party <= set(group) for group in groups) for party in parties)


@pytest.mark.parametrize(
    "options", [{}, dict(axis_index_groups=[[0, 1], [2, 3]]), dict(virtual_batch_size=4)], ids=str
)
@pytest.mark.parametrize("how", ["vmap", "replicated"])
def test_gradient_from_outside_the_mapped_axis(options, how, kernels):
    xs, scale, bias = inputs(shape=(4, 2, 3, 8))
    layer = partial(OURS["batch"], axis_name="i", **options)
    if how == "vmap":
        mapped = jax.jit(jax.vmap(jax.checkpoint(jax.jit(layer)), (0, None, None), axis_name="i"))
    else:
        xs, mapped = xs[0], jax.shard_map(layer, mesh=make_mesh(), in_specs=P(), out_specs=P("i"))

    def whole(xs, scale, bias):
        batch = xs if how == "vmap" else jnp.tile(xs, (4, 1, 1))
        parts = batch.reshape(2 if options else 1, -1, 3, 8)
        return jax.vmap(PLAIN["batch"], (0, None, None))(parts, scale, bias)

    assert_close(*(jax.jit(value_and_grads(f))(xs, scale, bias) for f in (mapped, whole)))


def one_channel(x, mask=None, **options):
    stats = jaxnorm.init_stats(1)
    mask = None if mask is None else mask[:, None]
    y, stats = jaxnorm.batch_norm(x[:, None], None, None, stats, mask=mask, momentum=0, **options)
    return y[:, 0], stats.mean[0], stats.var[0]


@every_map
@pytest.mark.parametrize(
    ("second", "mean", "var"), [([10, np.nan, np.nan], 4, 12.5), ([np.nan] * 3, 2, 2 / 3)]
)
def test_uneven_and_empty_shards(how, second, mean, var):
    x = np.array([[1, 2, 3], second], "float32")
    y, *stats = across(how, partial(one_channel, training=True, axis_name="i"), x, ~np.isnan(x))
    assert_close(stats, [np.full(2, mean), np.full(2, var)])
    assert_close(np.asarray(y)[0], (x[0] - mean) / np.sqrt(var + 1e-5))


def test_shards_stay_accurate_at_a_large_mean(backend):
    x = draw(0, (4, 1000), mean=1e4) + np.arange(4, dtype="float32")[:, None]
    y, *_ = across("shard_map", partial(one_channel, training=True, axis_name="i"), x)
    exact = np.asarray(x, "float64")
    assert_close(y, (exact - exact.mean()) / exact.std(), 1e-3)


def test_state_with_features_split_by_shard_map():
    step = partial(jaxnorm.batch_norm, training=True)
    x, state = P(None, None, "i"), jaxnorm.RunningStats(P("i"), P("i"), P())
    specs = dict(in_specs=(x, P("i"), P("i"), state), out_specs=(x, state))
    mapped = jax.jit(jax.shard_map(step, mesh=make_mesh(), **specs))
    assert_close(mapped(*inputs(), STATS), step(*inputs(), STATS))


def test_ghost_batches(backend):
    x = jnp.array([1.0, 3, 10, 14])
    result = one_channel(x, training=True, virtual_batch_size=2)
    assert_close(result, (np.array([-1, 1, -1, 1]), 7, 2.5))
    assert_close(one_channel(x[:3], training=False, virtual_batch_size=2)[0], x[:3])
    with pytest.raises(ValueError, match="virtual_batch_size=2 does not divide the batch size 3"):
        one_channel(x[:3], training=True, virtual_batch_size=2)


@pytest.mark.parametrize("size", [3, 4, 12])  # within a shard, across its edge, and of two shards
@pytest.mark.parametrize("how", [AxisType.Auto, AxisType.Explicit, "shard_map"], ids=str)
def test_ghost_batches_on_any_mesh(size, how, kernels):
    args = inputs(shape=(24, 3, 8))

    def apart(x, scale, bias):
        ghosts = x.reshape(-1, size, 3, 8)
        y = jax.vmap(PLAIN["renorm"], (0, None, None))(ghosts, scale, bias).reshape(x.shape)
        batch = ghosts.mean((1, 2)).mean(0), ghosts.var((1, 2)).mean(0)
        return y, [(old + new) / 2 for old, new in zip(STATS, batch, strict=False)] + [1]

    def with_state(layer):
        return lambda *args: (value_and_grads(lambda *a: layer(*a)[0])(*args), layer(*args)[1])

    want = jax.jit(with_state(apart))(*args)
    options = dict(stats=STATS, training=True, momentum=0.5, virtual_batch_size=size, **LIMITS)
    layer = partial(jaxnorm.batch_renorm, **options)
    mesh, specs = make_mesh(AxisType.Auto if how == "shard_map" else how), (P("i"), P(), P())
    if how == "shard_map":
        synced = partial(layer, axis_name="i")
        layer = jax.shard_map(synced, mesh=mesh, in_specs=specs, out_specs=(P("i"), P()))
    args = place(mesh, args, specs)
    with jax.set_mesh(mesh):
        actual, found = compile_and_run(with_state(layer), *args)
    assert_close(actual, want)
    if size != 4 or how == "shard_map":  # XLA cannot split 6 ghost batches over 4 devices
        assert "all-gather" not in found


def test_pmap_keeps_the_kernels(kernels):
    xs, scale, bias = inputs(shape=(4, 2, 3, 8))
    step = jax.pmap(
        value_and_grads(partial(OURS["batch"], axis_name="i")), "i", in_axes=(0, None, None)
    )
    assert step.lower(xs, scale, bias).as_text().count("@jaxnorm(") == 4


def test_three_and_six_devices_gather_nothing():
    flags = {"JAX_NUM_CPU_DEVICES": "6", "XLA_FLAGS": "--xla_backend_optimization_level=0"}
    script = Path(__file__).with_name("odd_meshes.py")
    subprocess.run([sys.executable, script], env=os.environ | flags, check=True)


@pytest.mark.parametrize("name", OURS)
@pytest.mark.parametrize("split", [P(("i", "j")), P("i", None, "j")], ids=str)
def test_a_scan_around_a_partly_manual_mesh(name, split):
    def twice(layer):
        def scanned(x, *p):
            return jax.lax.scan(lambda x, _: (x + layer(x, *p) / 4, None), x, length=2)[0]

        return jax.jit(value_and_grads(scanned))

    mesh = jax.make_mesh((2, 2), ("i", "j"), (AxisType.Explicit,) * 2)
    sync = dict(axis_name="i") if name in ("batch", "renorm") else {}
    specs = dict(in_specs=(P("i"), P(), P()), out_specs=P("i"), axis_names={"i"})
    layer = jax.shard_map(partial(OURS[name], **sync), mesh=mesh, **specs)
    expected = twice(PLAIN[name])(*inputs())
    with jax.set_mesh(mesh):
        assert_close(twice(layer)(*place(mesh, inputs(), (split, P(), P()))), expected, floor=1.0)


@pytest.mark.parametrize("name", ["moments", "batch"])
def test_shards_of_the_features_skip_a_bad_batch_together(name):
    def update(state, x):
        if name == "moments":
            return jaxnorm.update_moments(state, x, nonfinite="batch")
        return jaxnorm.batch_norm(x, None, None, state, training=True)[1]

    x = draw(0, (5, 8))
    state = jaxnorm.init_moments(x[0]) if name == "moments" else jaxnorm.init_stats(8)
    specs = jax.tree.map(lambda a: P("i") if a.ndim else P(), state)
    mapped = jax.shard_map(
        update, mesh=make_mesh(), in_specs=(specs, P(None, "i")), out_specs=specs
    )
    mapped = jax.jit(mapped)
    assert_close(mapped(state, x)[:3], jax.jit(update)(state, x)[:3])
    assert_close(mapped(state, x.at[2, 7].set(np.nan)), state, 0)


def test_unchecked_shards_of_the_features_keep_one_count():
    """They could be separate models too, so a NaN on one stops no other, and nothing is sent."""

    def update(stats, x):
        return jaxnorm.batch_norm(x, None, None, stats, training=True, momentum=0.0)[1]

    x, specs = draw(0, (5, 8)), jaxnorm.RunningStats(P("i"), P("i"), P())
    options = dict(in_specs=(specs, P(None, "i")), out_specs=specs, check_vma=False)
    mapped = jax.shard_map(update, mesh=make_mesh(), **options)
    stats, found = compile_and_run(mapped, jaxnorm.init_stats(8), x.at[2, 7].set(np.nan))
    assert {int(shard.data) for shard in stats.count.addressable_shards} == {1}
    assert_close(stats.mean, np.append(np.mean(np.float64(x), 0)[:6], [0, 0]))
    assert found.keys() <= {"jaxnorm"}
