"""Implementations of the operations that layers are made of.

`xla` defines every operation and serves every call. A kernel backend offers functions of the
same names and signatures, and two more, each of which returns a reason or `None`:

- `refusal(op, spec, operands)`: why it cannot run the operation.
- `objection(op, spec, operands)`: why `"auto"` should prefer XLA although it can.

There, `operands` maps argument names to values with a shape and a dtype.
"""
