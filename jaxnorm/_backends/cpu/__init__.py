"""The C++ kernels for the CPU, behind XLA's foreign function interface."""

from functools import partial

from jaxnorm._backends import operations as ops
from jaxnorm._backends.contract import Kernel, Refusal, Support
from jaxnorm._backends.cpu import calls, library, objections
from jaxnorm._backends.cpu.views import find_view
from jaxnorm._backends.spec import WindowSpec

SUPPORT = Support(
    name="CPU kernels",
    operations=(
        *(ops.FORWARD, ops.BACKWARD),
        *(ops.MOMENTS, ops.APPLY, ops.SUMS, ops.INPUT_GRAD),
        *(ops.LRN_FORWARD, ops.LRN_BACKWARD),
    ),
    optional_operands=("residual", "dtotal", "scale", "bias", "skip", "mask"),
    activations=(None, "relu", "silu"),
    dtypes=("float16", "bfloat16", "float32", "float64"),
    epsilon_rules=("inside", "max", "outside"),
)


def missing_device(platform: str) -> str | None:
    return None if platform == "cpu" else "the CPU"


def select(call: ops.Call) -> Kernel | Refusal:
    if refusal := SUPPORT.refusal(call):
        return refusal
    if isinstance(call.spec, WindowSpec):
        kernel = Kernel(partial(calls.run_lrn, call), objections.to_lrn(call))
    else:
        view = find_view(call.spec, call.x.shape, call.op in (ops.FORWARD, ops.BACKWARD))
        if view is None:
            return Refusal("no CPU kernel has this order of reduced, feature and other axes")
        if call.spec.epsilon_rule != "inside" and view.kernel != "rows":
            return Refusal(f"only the last axes take the epsilon rule {call.spec.epsilon_rule!r}")
        mask = call.operands.get("mask")
        if mask is not None and any(mask.shape[axis] != 1 for axis in view.unmasked_axes):
            return Refusal("the CPU kernels take no mask that varies along the features")
        kernel = Kernel(partial(calls.run_norm, call, view), objections.to_norm(call, view))
    problem = library.load().problem
    return Refusal(problem) if problem else kernel
