"""Times several contenders fairly in one process."""

import os
import statistics
import sys
import time
from collections.abc import Callable, Mapping

# By default glibc maps every large buffer afresh, and page faults swamp the work itself.
ALLOCATOR = {
    "MALLOC_MMAP_THRESHOLD_": "2000000000",
    "MALLOC_TRIM_THRESHOLD_": "4000000000",
    "MALLOC_ARENA_MAX": "1",
}
PAUSE = 0.02  # seconds for the previous contender's threads to stop spinning
BURST = 0.02  # seconds of calls in each turn


def restart_with_allocator_settings() -> None:
    """glibc reads them only at start-up. Settings that are already there are kept."""
    if not ALLOCATOR.keys() <= os.environ.keys():
        os.execve(sys.executable, sys.orig_argv, ALLOCATOR | dict(os.environ))


def _seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def race(contenders: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Median seconds a call. Contenders take turns, and each call must wait for its result."""
    repeats = {}
    for name, call in contenders.items():
        call()  # compiles
        repeats[name] = max(1, round(BURST / _seconds(call)))
    turns: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, call in contenders.items():
            time.sleep(PAUSE)
            call()  # wakes its threads and takes the cache over
            turns[name].append(statistics.median(_seconds(call) for _ in range(repeats[name])))
    return {name: statistics.median(times) for name, times in turns.items()}
