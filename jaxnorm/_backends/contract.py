"""What a backend of kernels offers.

It is a module with three names:

- `SUPPORT`, a `Support` that lists what it knows.
- `select(call)`, which returns a `Kernel` or a `Refusal`. It refuses all that `SUPPORT` does not
  list, so an operand or an activation that is added later cannot be ignored.
- `missing_device(platform)`, which says what the kernels need if they cannot run on `platform`.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from jaxnorm._backends.operations import MASK, Call, Operation
from jaxnorm._backends.spec import Activation, Arrays, EpsilonRule, Policy, Spec


@dataclass(frozen=True)
class Kernel:
    run: Callable[[Arrays], Arrays]  # from the call's operands to exactly its results
    why_not_auto: str | None = None  # why "auto" should prefer XLA all the same


@dataclass(frozen=True)
class Refusal:
    reason: str


@dataclass(frozen=True)
class Support:
    """Within these lists, only the layout of a call or the machine can be a reason to refuse."""

    name: str  # as a reason calls the kernels
    operations: Collection[Operation]
    optional_operands: Collection[str]
    activations: Collection[Activation | None]
    dtypes: Collection[str]
    policies: tuple[Policy, ...]
    epsilon_rules: tuple[EpsilonRule, ...] = ("inside",)

    def refusal(self, call: Call) -> Refusal | None:
        if call.op not in self.operations:
            return Refusal(f"the {self.name} lack the operation {call.op}")
        for name in call.operands:
            if name in call.op.optional and name not in self.optional_operands:
                return Refusal(f"the {self.name} take no {name}")
        dtypes = [a.dtype for name, a in call.operands.items() if call.op.operands[name] != MASK]
        if isinstance(call.spec, Spec):
            dtypes.append(call.spec.dtype)
            if call.spec.activation not in self.activations:
                return Refusal(f"the {self.name} lack the activation {call.spec.activation!r}")
            if call.spec.epsilon_rule not in self.epsilon_rules:
                return Refusal(f"the {self.name} lack the epsilon rule {call.spec.epsilon_rule!r}")
            if call.spec.policy not in self.policies:
                return Refusal(f"the {self.name} lack the policy {call.spec.policy!r}")
        for dtype in dtypes:
            if dtype.name not in self.dtypes:
                return Refusal(f"the {self.name} take {', '.join(self.dtypes)}, but not {dtype}")
        return None
