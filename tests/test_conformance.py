"""Drawn calls of every operation, on every backend, against float64 NumPy.

CI repeats this file for each instruction set, and under the sanitizers.
"""

import dataclasses
import io
import math
import os
import random
import shlex
import subprocess

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from gpu_interpreter import card_or_interpreter
from support import TOLERANCE, assert_close

from jaxnorm._backends import cpu, gpu
from jaxnorm._backends import operations as ops
from jaxnorm._backends.contract import Refusal
from jaxnorm._backends.spec import (
    ACTIVATIONS,
    EPSILON_RULES,
    POLICIES,
    Spec,
    WindowSpec,
    working_dtype,
)
from jaxnorm._core.normalize import normalize
from jaxnorm._core.plan import Plan
from jaxnorm._core.routing import current_route

pytestmark = pytest.mark.usefixtures("x64")

# Each letter is an axis: the parameters span it (f), it is reduced (r), both (w) or neither (o).
# Beside each layout that a backend lists are the letters that a mask may vary along.
WHOLE_PASS = {"ow": "o", "fow": "fo", "owo": "o", "fowo": "fo"}
CHANNELS = {"ofw": "o", "rf": "r", "rfr": "r", "orfw": "or", "ofwr": "or", "forf": "or", "ow": "o"}
UNLISTED = ["ro", "rfrf", "wow"]
DTYPES = [(name, name) for name in ("float32", "float32", "bfloat16", "float16", "float64")]
DTYPES += [("bfloat16", "float32"), ("float32", "bfloat16"), ("float16", "float32")]
SIZES = [2, 3, 5, 8, 13, 16, 32, 33, 48, 67, 130, 300]
LRN = (ops.LRN_FORWARD, ops.LRN_BACKWARD)
ON_AN_ACCELERATOR = jax.default_backend() != "cpu"


def draw_shape(rng, rank, most):
    while math.prod(shape := tuple(rng.choices(SIZES, k=rank))) > most:
        pass
    return shape


def draw_call(op, rng, layouts, support=None, most=200_000):
    """A call and its operands. With `support`, they are among what it lists."""
    dtypes = [pair for pair in DTYPES if not support or set(pair) <= set(support.dtypes)]
    dtype, out = map(jnp.dtype, rng.choice(dtypes))
    values, layout = np.random.default_rng(rng.getrandbits(32)), rng.choice(list(layouts))
    shape = draw_shape(rng, len(layout), most)
    if op in LRN:
        axis = rng.randrange(len(shape))
        reach = (min(rng.choice([0, 1, 2, 2, 20]), shape[axis] - 1) for _ in range(2))
        spec = WindowSpec(axis, *reach, 1.5, 0.3, rng.choice([0.75, 0.6]))
        operands = {name: values.normal(size=shape).astype(dtype) for name in op.required}
        return ops.Call(op, spec, operands, tuple(op.results)), operands

    features, reduced = (tuple(i for i, c in enumerate(layout) if c in k) for k in ("fw", "rw"))
    activation = rng.choice([None, *(support.activations if support else ACTIVATIONS)])
    spec = Spec(reduced, features, 0.01, out, rng.random() < 0.7, activation)
    # The kernels know the other rules only in whole passes over the last axes.
    if not support or (layout in ("ow", "fow") and op in ops.WHOLE_PASSES):
        rule = rng.choice(support.epsilon_rules if support else EPSILON_RULES)
        spec = dataclasses.replace(spec, epsilon_rule=rule, epsilon=1.5 if rule == "max" else 0.01)
    spec = dataclasses.replace(spec, policy=rng.choice(["layer", *POLICIES]))
    offered = [name for name in op.optional if not support or name in support.optional_operands]
    names = [*op.required, *(name for name in offered if rng.random() < 0.5)]
    working = working_dtype(dtype, out)

    def operand(name):
        role = op.operands[name]
        if role is ops.MASK:
            sizes = [n if c in layouts[layout] else 1 for c, n in zip(layout, shape, strict=True)]
            return values.random([rng.choice([1, n, n, n]) for n in sizes]) < 0.7
        if role is ops.PARAMETER:
            sizes = spec.params_shape(shape)
            return values.normal(size=(rng.choice([1, sizes[0]]), *sizes[1:])).astype(working)
        if role is ops.STATISTIC:
            unused = not spec.center and name == "mean"
            return values.uniform(1, 3, spec.stats_shape(shape)).astype(working) * (not unused)
        narrow = ["bfloat16", "float16"] if dtype == "float32" else []
        kind = {ops.INPUT: dtype, ops.OUTPUT: out, ops.ADDEND: rng.choice([dtype, *narrow])}[role]
        return values.normal(2 * (name == "x"), size=shape).astype(jnp.dtype(kind))

    operands = {name: operand(name) for name in names}
    for name in ("x", "skip") if "mask" in operands else ():
        spoiled = ~operands["mask"] & (values.random(shape) < 0.1)
        garbage = rng.choice([np.nan, np.inf]) if spec.policy == "layer" else np.nan
        operands.get(name, operands["x"])[spoiled] = garbage
    needs = {"total": "residual", "dskip": "skip"}
    possible = [name for name in op.results if needs.get(name, "x") in operands]
    results = [name for name in possible if rng.random() < 0.8] or possible
    return ops.Call(op, spec, operands, tuple(results)), operands


def expected(call, operands):
    if call.op not in LRN:
        return reference.operation(call.spec, **operands)
    spec, x = call.spec, operands["x"]
    window = ((spec.before, spec.after), spec.k, spec.alpha, spec.beta, spec.axis)
    y, dx = reference.local_response_norm(x, operands.get("dy", x), *window)
    return {"y": y, "dx": dx}


def check(call, operands, run, **compiler_options):
    compare(call, operands, jax.jit(run, compiler_options=compiler_options)(operands))


def compare(call, operands, actual, rounds_dz=ON_AN_ACCELERATOR):
    want = expected(call, operands)
    assert sorted(actual) == sorted(call.results), call
    for name, array in actual.items():
        # A sum's error grows with its terms' size, even where they cancel.
        floor = max(1, math.sqrt(call.x.size / array.size))
        padded = np.isnan(want[name])
        if call.op in LRN or call.spec.policy == "layer":
            assert name == "total" or not padded.any()  # only the total keeps padding as it is
        np.testing.assert_array_equal(np.isnan(reference.wide(array)), padded)
        array, exact = (np.where(padded, np.zeros((), a.dtype), a) for a in (array, want[name]))
        dtype = call.result_type(name).dtype
        tolerance = TOLERANCE[dtype.name]
        if rounds_dz and "skip" in operands and call.spec.activation == "silu":
            tolerance = max(tolerance, TOLERANCE[call.spec.dtype.name])
        assert_close({name: array}, {name: exact}, tolerance, floor, dtype)


def layouts_of(op):
    return CHANNELS | WHOLE_PASS if op in ops.WHOLE_PASSES else CHANNELS


def cases(operations, count):
    """The whole passes have the most paths."""
    weights = {op: 4 if op in ops.WHOLE_PASSES else 1 for op in operations}
    rows = [(op, seed) for op in operations for seed in range(count * weights[op])]
    return pytest.mark.parametrize(("op", "seed"), rows, ids=str)


@cases(ops.OPERATIONS, 2)
def test_xla_serves_everything(op, seed):
    layouts = dict.fromkeys([*layouts_of(op), *UNLISTED], "frwo")
    call, operands = draw_call(op, random.Random(f"xla {op} {seed}"), layouts, most=5000)
    check(call, operands, call.reference)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_gradient_that_accelerators_take_after_a_skip_and_silu(dtype, monkeypatch):
    monkeypatch.setattr("jax.lax.platform_dependent", lambda x, cpu, default: default(x))
    spec, normal = (
        Spec((1,), (1,), 0.01, jnp.dtype(dtype), True, "silu"),
        np.random.default_rng(0).normal,
    )
    operands = {name: normal(size=(9, 40)).astype(spec.dtype) for name in ("x", "dy", "skip")}
    operands |= {name: normal(size=(1, 40)).astype("float32") for name in ("scale", "bias")}
    operands |= {name: np.full((9, 1), 0.5, "float32") for name in ("mean", "var")}
    call = ops.Call(ops.BACKWARD, spec, operands, tuple(ops.BACKWARD.results))
    compare(call, operands, jax.jit(call.reference)(operands), rounds_dz=True)


@pytest.mark.usefixtures("kernels")
@cases(cpu.SUPPORT.operations, 14)
def test_the_cpu_kernels_serve_what_they_list(op, seed):
    call, operands = draw_call(op, random.Random(f"cpu {op} {seed}"), layouts_of(op), cpu.SUPPORT)
    kernel = cpu.select(dataclasses.replace(call, spare_dy=call.x.shape if seed % 2 else None))
    assert not isinstance(kernel, Refusal), kernel
    check(call, operands, kernel.run)


@pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="needs jax 0.11.2")
@cases(gpu.SUPPORT.operations, 1)
def test_the_gpu_kernels_serve_what_they_list(op, seed):
    rng = random.Random(f"gpu {op} {seed}")
    call, operands = draw_call(op, rng, {"ow": ""}, gpu.SUPPORT, most=600)
    with jax.enable_x64(False), card_or_interpreter():
        kernel = gpu.select(call)
        assert not isinstance(kernel, Refusal), kernel
        # XLA compiles the interpreter, and must round wherever the kernel does on a card.
        check(call, operands, kernel.run, xla_allow_excess_precision=False)


def unlisted_changes(call, support):
    """Calls that differ from a listed one in one thing that is not listed, each with its name."""
    op, spec, x = call.op, call.spec, call.x
    for name in op.optional.keys() - set(support.optional_operands):
        yield name, dataclasses.replace(call, operands=call.operands | {name: x})
    for name in {"float8_e5m2", "float64"} - set(support.dtypes):
        yield name, dataclasses.replace(call, operands=call.operands | {"x": x.astype(name)})
    if op in LRN:
        return
    options = [("activation", a) for a in {"gelu", *ACTIVATIONS} - set(support.activations)]
    options += [("epsilon_rule", r) for r in {"min", *EPSILON_RULES} - set(support.epsilon_rules)]
    options += [("policy", p) for p in {"lenient", *POLICIES} - set(support.policies)]
    for option, value in [*options, ("dtype", jnp.dtype("float8_e5m2"))]:
        changed = dataclasses.replace(spec, **{option: value})
        yield str(value), dataclasses.replace(call, spec=changed)


@pytest.mark.parametrize("backend", [cpu, gpu], ids=["cpu", "gpu"])
@pytest.mark.parametrize("op", ops.OPERATIONS, ids=str)
def test_backends_refuse_what_they_do_not_list(backend, op):
    support, rng = backend.SUPPORT, random.Random(str(op))
    for layout in [*layouts_of(op), *UNLISTED]:
        call, operands = draw_call(op, rng, {layout: "frwo"}, support, most=500)
        if op in support.operations:
            assert support.refusal(call) is None
            unlisted = list(unlisted_changes(call, support))
            later = dataclasses.replace(op, optional={**op.optional, "gate": ops.INPUT})
            gated = ops.Call(later, call.spec, operands | {"gate": call.x}, call.results)
            assert "gate" in dataclasses.replace(support, operations=[later]).refusal(gated).reason
        else:
            unlisted = [(op.name, call)]
        for name, changed in unlisted:
            assert name in support.refusal(changed).reason
            assert isinstance(backend.select(changed), Refusal)


def test_an_operand_that_is_not_declared_is_refused():
    x = jnp.ones((2, 3))
    spec = Spec((1,), (1,), 0.1, x.dtype)
    with pytest.raises(TypeError, match=r"does not declare.*gate"):
        normalize(Plan(current_route("layer_norm"), spec), {"x": x, "gate": x})
    with pytest.raises(TypeError, match="but was given"):
        ops.Call(ops.MOMENTS, spec, {"x": x, "scale": x}, ("mean",))


REPLAY = shlex.split(os.environ.get("JAXNORM_REPLAY", ""))


def replay(call, kernel, sizes, operands, **options):
    """Stands in for the call to XLA's FFI, and runs tests/cpu/replay.cc instead."""
    types = {name: call.result_type(name) for name in call.results}
    options["activation"] = ["none", "relu", "silu"].index(options.get("activation", "none"))
    options["epsilon_rule"] = EPSILON_RULES.index(options.get("epsilon_rule", "inside"))
    options["policy"] = POLICIES.index(options.get("policy", "layer"))
    names = ["epsilon", "center", "activation", "policy", "epsilon_rule"]
    names += ["before", "after", "k", "alpha", "beta"]
    words = [kernel, call.op.name, *(float(options.get(n, 0)) for n in names)]
    words += [len(sizes), *sizes]
    for name, like in (operands | types).items():
        kind = ["float16", "bfloat16", "float32", "float64"].index(like.dtype.name)
        words += [name, kind, like.size, int(name in types)]

    given = b"".join(np.asarray(array).tobytes() for array in operands.values())
    done = subprocess.run(
        [*REPLAY, *map(str, words)], input=given, stdout=subprocess.PIPE, check=True
    )
    stream = io.BytesIO(done.stdout)
    return {
        name: np.frombuffer(stream.read(t.size * t.dtype.itemsize), t.dtype).reshape(t.shape)
        for name, t in types.items()
    }


@pytest.mark.skipif(not REPLAY, reason="needs JAXNORM_REPLAY: a build for Arm, or under TSan")
@cases(cpu.SUPPORT.operations, 14)
def test_the_kernels_outside_the_runtime(op, seed, monkeypatch):
    monkeypatch.setattr("jaxnorm._backends.cpu.calls._ffi_call", replay)
    call, operands = draw_call(op, random.Random(f"cpu {op} {seed}"), layouts_of(op), cpu.SUPPORT)
    compare(call, operands, cpu.select(call).run(jax.tree.map(jnp.asarray, operands)))
