"""Runs a `jax.distributed` program as several CPU processes on this machine."""

import os
import signal
import socket
import subprocess
import sys
import time
from functools import partial

LOOPBACK = "127.0.0.1"


def launch(command: list[str], processes: int) -> None:
    """Runs `command` once for each process, adding `--coordinator` and `--process-id`.

    If one fails, the others would wait for it in their next collective, so this ends them and
    exits with an error.
    """
    with socket.create_server((LOOPBACK, 0)) as probe:
        coordinator = f"{LOOPBACK}:{probe.getsockname()[1]}"
    # gRPC would reach even loopback through a proxy that the environment names.
    env = {name: value for name, value in os.environ.items() if "_proxy" not in name.lower()}
    env["JAX_PLATFORMS"] = "cpu"
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("error: terminated; stopping the workers"))
    workers: list[subprocess.Popen[bytes]] = []
    try:
        for index in range(processes):
            flags = ["--coordinator", coordinator, "--process-id", str(index)]
            workers.append(subprocess.Popen([*command, *flags], env=env))
            print(f"started worker {index} (pid {workers[-1].pid})", flush=True)
        while not any(codes := [worker.poll() for worker in workers]) and None in codes:
            time.sleep(0.02)
    finally:
        for worker in workers:
            worker.kill()  # JAX takes SIGTERM for a notice of preemption, and carries on
        for worker in workers:
            worker.wait()
    if failures := [_describe(index, code) for index, code in enumerate(codes) if code]:
        sys.exit(f"error: {' and '.join(failures)}, so all workers were stopped")


def keep_collectives_on_loopback() -> None:
    """Call this in a worker before JAX starts its backend.

    Gloo, which carries the CPU's collectives, listens on the address of the host's name. JAX has
    no public setting for that, so this changes the default of a private function.
    """
    try:
        from jaxlib import _jax

        _jax.make_gloo_tcp_collectives = partial(_jax.make_gloo_tcp_collectives, hostname=LOOPBACK)
    except (ImportError, AttributeError):
        print("warning: with this JAX, collectives use the host name's address", file=sys.stderr)


def _describe(index: int, code: int) -> str:
    how = f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
    return f"worker {index} {how}"
