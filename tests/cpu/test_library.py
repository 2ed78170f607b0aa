"""Loading the kernels, living without them, and their behaviour under threads."""

import os
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.serialize_executable import serialize
from plain import OURS, inputs
from support import assert_close, with_grads

import jaxnorm
from jaxnorm._backends.cpu import library

TESTS = Path(__file__).parents[1]


def python(script, cwd=TESTS.parent, **env):
    environment = {**os.environ, "JAX_PLATFORMS": "cpu", "PYTHONPATH": str(TESTS), **env}
    command = [sys.executable, "-W", "always:jaxnorm", "-c", script]
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def test_the_kernels_loaded():
    assert library.load().problem is None


def test_a_broken_library_warns_once_and_leaves_jax_working(tmp_path):
    shutil.copytree(Path(jaxnorm.__file__).parent, tmp_path / "jaxnorm")
    (tmp_path / "jaxnorm/_backends/cpu/kernels_baseline.so").write_text("not a library")
    script = """
import jax.numpy as jnp, jaxnorm
from jaxnorm.__main__ import main
for n in (512, 1024):
    assert jaxnorm.layer_norm(jnp.arange(512.0 * n).reshape(n, -1)).std().round(3) == 1
main()
"""
    done = python(script, tmp_path)
    assert done.stderr.count("RuntimeWarning: jaxnorm falls back to XLA") == 1
    assert "backend cpu: unavailable: the CPU kernels failed to load" in done.stdout


def test_results_do_not_depend_on_the_thread_count():
    script = """
import hashlib, jax, jaxnorm
from plain import inputs
from support import with_grads
x, scale, bias = inputs(shape=(3, 4000, 96))
x = x.at[1].multiply(1e-19)  # squares are subnormal, and every thread must treat those alike
layers = [
    lambda x, *p: jaxnorm.layer_norm(x, *p, epsilon=1e-34),
    lambda x, *p: jaxnorm.group_norm(x, *p, num_groups=8),
    lambda x, *p: jaxnorm.batch_norm(x, *p, jaxnorm.init_stats(96), training=True)[0],
    lambda x, *p: jaxnorm.instance_norm(x.reshape(3, 96, -1), *p, axis=1).reshape(x.shape),
    lambda x, *p: jaxnorm.layer_norm(x.reshape(3, 96, -1), *p, axis=1).reshape(x.shape),
    lambda x, *p: jaxnorm.local_response_norm(x),
    lambda x, *p: jaxnorm.instance_norm(x, *p, mask=x[..., :1] > 0, skip=x, activation="relu"),
    lambda x, *p: jaxnorm.rms_norm(x, x[0], axis=(1, 2)),
]
with jaxnorm.use_backend("cpu"):
    results = jax.tree.leaves([with_grads(layer, x[::-1], x, scale, bias) for layer in layers])
print(hashlib.sha256(b"".join(a.tobytes() for a in results)).hexdigest())
"""
    assert len({python(script, PJRT_NPROC=n).stdout for n in ("1", "7")}) == 1


def test_calls_from_several_python_threads():
    x, scale, bias = inputs(shape=(16, 4096, 8))

    def everything(x):
        with jaxnorm.use_backend("cpu"):
            return [with_grads(OURS[name], x, x, scale, bias) for name in ("layer", "batch", "lrn")]

    step = jax.jit(everything)
    alone = [step(x + i) for i in range(4)]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda i: jax.block_until_ready(step(x + i % 4)), range(24)))
    assert_close(together, alone * 6, 0)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (dict(version=np.int64(1)), "version is another than the kernels'"),
        (dict(epsilon=np.float32(1)), "epsilon is missing, or has the wrong type"),
        (dict(momentum=np.float64(1)), "an attribute is unknown"),
        (dict(activation="gelu"), "activation has an unknown value"),
        (dict(policy="lenient"), "policy has an unknown value"),
        (dict(operation="sideways"), "the operation is not one of this kernel's"),
        (dict(operation="apply"), "the operation is not one of this kernel's"),
        (dict(sizes=np.array([1, 3, 1, 5])), "x has the wrong size"),
        (dict(sizes=np.array([1, 4, 1, 3])), "scale has the wrong size"),
        (dict(sizes=np.array([-1, -3, 1, 4])), "a size is invalid"),
        (dict(sizes=np.array([3, 4])), "does not have the kernel's rank"),
        (dict(buffers="x scale bias y mean"), "var is missing"),
        (dict(buffers="x scale shift y mean var"), "shift is a buffer that the kernel did not use"),
        (dict(buffers="y scale bias x mean var"), "x is not an operand"),
    ],
)
def test_the_handler_refuses_what_it_does_not_know(change, complaint):
    assert jaxnorm.load_kernels()
    x, row, stat = jnp.ones((3, 4)), jnp.ones(4), jnp.ones(3)
    good = dict(
        version=np.int64(library.CONTRACT_VERSION),
        operation="forward",
        kernel="rows",
        buffers="x scale bias y mean var",
        sizes=np.array([1, 3, 1, 4]),
        epsilon=np.float64(1e-5),
        center=True,
        activation="none",
        policy="layer",
    )
    call = jax.ffi.ffi_call(library.TARGET, [x, stat, stat])
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=complaint):
        jax.block_until_ready(call(x, row, row, **good | change))


def test_a_stale_library_is_refused(monkeypatch):
    monkeypatch.setattr(library, "CONTRACT_VERSION", library.CONTRACT_VERSION + 1)
    with pytest.warns(RuntimeWarning, match="stale.*--no-cache-dir"):
        assert "stale" in library._load.__wrapped__().problem


def test_a_stored_executable_runs_after_load_kernels(tmp_path, kernels):
    x = inputs()[0]
    compiled = jax.jit(jaxnorm.layer_norm).lower(x).compile()
    (tmp_path / "step").write_bytes(pickle.dumps((serialize(compiled), np.asarray(x))))
    script = f"""
import pathlib, pickle, jax, jaxnorm
from jax.experimental.serialize_executable import deserialize_and_load
stored, x = pickle.loads(pathlib.Path({str(tmp_path / "step")!r}).read_bytes())
assert jaxnorm.load_kernels() is True
print(deserialize_and_load(*stored, execution_devices=jax.devices()[:1])(x).std().round(3))
"""
    assert python(script).stdout.strip() == "1.0"


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory as Linux reports it")
def test_scratch_stays_small_beside_the_input():
    """Shapes with few values for each parameter."""
    script = """
import pathlib, re, jax, jax.numpy as jnp, jaxnorm
def peak():
    status = pathlib.Path("/proc/self/status").read_text()
    return int(re.search(r"VmHWM:\\s*(\\d+)", status)[1]) * 1024
for layer, shape in [
    (lambda x, p: jaxnorm.group_norm(x, p, p, num_groups=32), (16384, 3, 512)),
    (lambda x, p: jaxnorm.layer_norm(x, p, p), (8, 1 << 21)),
    (lambda x, p: jaxnorm.layer_norm(x, p, p), (256, 1 << 16)),
]:
    x, p = jnp.ones(shape, "bfloat16"), jnp.ones(shape[-1])
    with jaxnorm.use_backend("cpu"):
        step = jax.jit(lambda x, p: jax.vjp(layer, x, p)[1](x)).lower(x, p).compile()
    known = step.memory_analysis()
    jax.block_until_ready((x, p))
    pathlib.Path("/proc/self/clear_refs").write_text("5")
    before = peak()
    jax.block_until_ready(step(x, p))
    print((peak() - before - known.temp_size_in_bytes - known.output_size_in_bytes) / x.nbytes)
"""
    assert max(map(float, python(script).stdout.split())) < 0.2


@pytest.mark.slow
@pytest.mark.parametrize("name", ["layer", "columns", "batch", "planes", "lrn"])
def test_more_than_two_to_the_31_values(name, kernels):
    """Copies of one block give that block's result. Needs about 14 GB."""
    block = inputs(shape=(1, 1024, 1024), dtype="bfloat16")[0]
    stats = jaxnorm.init_stats(1024)
    layer = {
        "layer": jaxnorm.layer_norm,
        "columns": lambda x: jaxnorm.layer_norm(x, axis=1),
        "batch": lambda x: jaxnorm.batch_norm(x, None, None, stats, training=True)[0],
        "planes": lambda x: jaxnorm.batch_norm(x, None, None, stats, training=True, axis=1)[0],
        "lrn": jaxnorm.local_response_norm,
    }[name]
    x = jnp.broadcast_to(block, (2050, 1024, 1024))
    # With x as its own cotangent, the gradient would cancel to nothing but rounding.
    for function in (layer, lambda x: jax.vjp(layer, x)[1](x * x)[0]):
        function = jax.jit(function)
        last = np.asarray(function(x))[-1:].copy()
        assert_close(last, function(block))


def test_the_reason_for_missing_kernels_is_the_real_one(tmp_path, monkeypatch):
    def no_cpu(backend):
        raise RuntimeError(f"Unknown backend {backend}")

    monkeypatch.setattr(jax, "local_devices", no_cpu)
    problem = library._load.__wrapped__().problem
    assert "JAX_PLATFORMS" in problem and "reinstall" not in problem
    (tmp_path / "build_failure.txt").write_text("MSVC 19 lacks the vector extensions")
    monkeypatch.setattr(library, "_folder", lambda: tmp_path)
    assert "not built: MSVC 19 lacks" in library._load.__wrapped__().problem
