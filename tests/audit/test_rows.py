"""What a row of the audit tells of its norm."""

import jax
import jax.numpy as jnp
import pytest
from flax import linen as nn
from jax import lax
from mistakes import length, mean, rms
from support import has_kernels

import jaxnorm

X = jax.ShapeDtypeStruct((4, 6, 8), "bfloat16")


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        x = nn.LayerNorm(1e-3, dtype=x.dtype)(x)
        return nn.GroupNorm(2, use_bias=False, dtype=x.dtype, name="groups")(x), None


def test_configuration_module_and_parameters():
    model = nn.scan(Block, variable_axes={"params": 0}, split_rngs={"params": True}, length=3)()
    variables = jax.eval_shape(model.init, jax.random.key(0), X, None)
    layer, group = jaxnorm.audit(model.apply, variables, X, None).rows
    assert (layer.shape, layer.axes, layer.dtype, layer.epsilon) == (
        X.shape,
        (2,),
        "bfloat16",
        1e-3,
    )
    assert (group.shape, group.axes, group.epsilon) == ((4, 6, 2, 4), (1, 3), 1e-6)
    assert layer.module.endswith("Block/LayerNorm_0") and group.module.endswith("Block/groups")
    path = "args[0]['params']['{}']['{}']".format
    assert layer.parameters == (path("LayerNorm_0", "scale"), path("LayerNorm_0", "bias"))
    assert group.parameters == (path("groups", "scale"),)


def test_one_array_as_two_parameters_and_a_gate_that_is_none():
    def function(x, gate, *, p):
        return rms(x) * (1 + p["w"]) + p["b"], rms(x + 1) * gate

    ones = jnp.ones(8)
    rows = jaxnorm.audit(function, X, X, p={"w": ones, "b": ones}).rows
    assert [row.parameters for row in rows] == [("kwargs['p']['w']", "kwargs['p']['b']"), ()]


def test_a_kept_row_knows_as_much():
    def function(w, x):
        centred = x - mean(x)
        return w * centred / jnp.sqrt(lax.stop_gradient(mean(centred**2)) + 0.25)

    (row,) = jaxnorm.audit(function, jnp.ones(8), X).rows
    assert (row.status, row.layer, row.backend) == ("kept", "layer_norm", None)
    assert (row.shape, row.axes, row.epsilon, row.parameters) == (X.shape, (2,), 0.25, ("args[0]",))


def test_epsilon_is_as_written():
    (row,) = jaxnorm.audit(lambda x: x / (length(x) + 1e-3), jnp.ones((4, 16))).rows
    assert row.epsilon == 1e-3


def test_a_batch_renorm_is_one_row_that_points_to_ours():
    def renorm(x, running_mean, running_var):
        m, v, deviation = x.mean(0), x.var(0), jnp.sqrt(running_var + 1e-3)
        r = jnp.clip(lax.stop_gradient(jnp.sqrt(v + 1e-3) / deviation), 1 / 3, 3)
        d = jnp.clip(lax.stop_gradient((m - running_mean) / deviation), -5, 5)
        return (x - (m - d * jnp.sqrt(v + 1e-3) / r)) * lax.rsqrt(v / r**2 + 1e-3)

    report = jaxnorm.audit(renorm, jnp.ones((4, 8)), jnp.ones(8), jnp.ones(8))
    (row,) = report.rows
    assert row.layer == "batch_renorm" and "BatchRenorm" in row.reason and not report.findings


def on_two_devices(function, by_shard):
    mesh = jax.make_mesh((2,), ("i",), axis_types=(jax.sharding.AxisType.Auto,))
    if by_shard:
        function = jax.shard_map(function, mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P("i"))
    return function, jax.NamedSharding(mesh, jax.P("i"))


PROGRAMS = {
    "plain": lambda: (rms, None),
    "requested": lambda: (jaxnorm.use_backend("xla")(jax.jit(lambda x: rms(x))), None),
    "no kernel": lambda: (lambda x: x * lax.rsqrt(mean(x * x, (0, 2)) + 1e-6) * x[0], None),
    "ours": lambda: (jaxnorm.layer_norm, None),
    "partitioned": lambda: on_two_devices(rms, by_shard=False),
    "by shard": lambda: on_two_devices(rms, by_shard=True),
}


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.pairwise(most=2)
def test_the_backend_is_the_one_that_lowering_picks(name):
    function, sharding = PROGRAMS[name]()
    x = jax.ShapeDtypeStruct((64, 32, 256), "float32", sharding=sharding)
    report = jaxnorm.audit(function, x)
    (choice,) = jaxnorm.explain(jaxnorm.fuse(function), x)
    assert [row.backend for row in report.rows] == [choice.backend]
    assert f"fused ({choice.backend})" in str(report)
    if name in ("plain", "by shard"):
        assert choice.backend == ("cpu" if has_kernels() else "xla")
