"""The reference function of every operation, in jax.numpy. It serves every call on any platform.

The formulas are in `normalize.py`, `statistics.py` and `local_response.py`. `tuning.py` holds what
only steers the compiler. After a change, count the passes over memory with
examples/benchmarks/gpu_passes.py.
"""
