"""The operations that layers are made of, and their implementations.

`operations.py` declares each operation. Its reference function is in `xla`, which serves every
call. `contract.py` says what a backend offers.
"""
