"""Times each layer beside Flax, PyTorch and the memory floor, on JAX's default device.

The floor is the time to read and write one array of the input's size, or two of each with the
backward pass. Every other column is that contender's time over jaxnorm's: above 1, jaxnorm wins.
"""

import argparse
import importlib.util
import math
import os
import re
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cases
import jax
import jax.numpy as jnp
import timing
from cases import Case

import jaxnorm

GPU_MEGABYTES = 256  # several times any card's L2 cache
# The layers that each peer has as one fused operation. The means of a table count only those.
LIKE_FOR_LIKE = {"Flax": ("layer", "rms", "batch", "group", "instance")}
LIKE_FOR_LIKE["PyTorch"] = ("layer", "batch", "group", "instance")
CHARTED = (*LIKE_FOR_LIKE["Flax"], "renorm", "lrn")
Times = dict[str, float]


def jitted(
    function: Callable[..., Any], args: tuple, backend: str = "auto"
) -> Callable[[], object]:
    with jaxnorm.use_backend(backend):
        compiled = jax.jit(function).lower(*args).compile()
    return lambda: jax.block_until_ready(compiled(*args))


def tokamax_layer(case: Case) -> cases.Layer:
    import tokamax

    def layer(x: jax.Array, scale: jax.Array, bias: jax.Array, stats: Any) -> Any:
        center = case.layer == "layer"
        offset = bias if center else None
        return tokamax.layer_norm(x, scale, offset, axis=case.axis, subtract_mean=center), None

    return layer


def measure(case: Case, dtype: str, backward: bool, args: argparse.Namespace) -> Times:
    x, dy = (jax.random.normal(jax.random.key(seed), case.shape, dtype) for seed in range(2))
    ones = jnp.ones(case.shape[case.axis])
    inputs = (dy,) * backward + (x, ones, ones, jaxnorm.init_stats(ones.shape))
    wrap = cases.with_gradient if backward else lambda layer: layer
    # Whole words and kilobytes: converting half precision, or an odd count, would slow the floor.
    words = tuple(
        jnp.full(math.ceil(x.nbytes / 1024) * 256, i, jnp.uint32) for i in range(1 + backward)
    )
    contenders = {
        "jaxnorm": jitted(wrap(cases.ours(case)), inputs),
        "floor": jitted(lambda *arrays: [array + 1 for array in arrays], words),
        "Flax": jitted(wrap(cases.flax(case)), inputs),
        "XLA backend": jitted(wrap(cases.ours(case)), inputs, "xla"),
    }
    if jax.default_backend() == "gpu" and case.layer in ("layer", "rms"):
        try:
            contenders["GPU kernel"] = jitted(wrap(cases.ours(case)), inputs, "gpu")
        except ValueError as refusal:
            print(refusal)
    if args.tokamax and case.layer in ("layer", "rms"):
        contenders["Tokamax"] = jitted(wrap(tokamax_layer(case)), inputs)
    if args.torch:
        import torch_peer

        for name in ["PyTorch", "torch.compile"][: 1 + args.compile]:
            if call := torch_peer.contender(case, x, dy, backward, name != "PyTorch"):
                contenders[name] = call
    return timing.race(contenders, args.rounds)


def resize(case: Case, dtype: str, megabytes: float) -> Case:
    example = math.prod(case.shape[1:]) * jnp.dtype(dtype).itemsize
    return case._replace(shape=(max(2, round(megabytes * 2**20 / example)), *case.shape[1:]))


def table(dtype: str, backward: bool, args: argparse.Namespace) -> dict[Case, Times]:
    """Prints a Markdown table as it measures."""
    on_gpu = jax.default_backend() == "gpu"
    peers = ["Flax", "PyTorch", "torch.compile"][: 1 + args.torch + args.compile]
    peers += ["XLA backend", "GPU kernel"][: 1 + on_gpu] + ["Tokamax"] * args.tokamax

    def row(label: object, ms: str, results: dict[Case, Times]) -> None:
        def ratio(top: str, bottom: str) -> str:
            alike = LIKE_FOR_LIKE.get(top, LIKE_FOR_LIKE["Flax"])
            counted = [t for c, t in results.items() if c.layer in alike or isinstance(label, Case)]
            known = [times[top] / times[bottom] for times in counted if top in times]
            return f"{statistics.geometric_mean(known):.2f}" if known else ""

        cells = [ms, ratio("jaxnorm", "floor"), *(ratio(peer, "jaxnorm") for peer in peers)]
        print(f"| {label!s:<34} |", " | ".join(f"{cell:>6}" for cell in cells), "|", flush=True)

    print(
        f"\n| {dtype}, forward{' and backward' * backward} | ms | over floor |",
        *(f"{p} |" for p in peers),
    )
    print("|---|" + "--:|" * (2 + len(peers)))
    results = {}
    for case in args.cases:
        case = resize(case, dtype, args.megabytes) if args.megabytes else case
        times = results[case] = measure(case, dtype, backward, args)
        row(case, f"{times['jaxnorm'] * 1e3:.3f}", {case: times})
    row("Geometric mean, like for like", "", results)
    return results


def draw_chart(results: dict[str, dict[Case, Times]], path: Path) -> None:
    import matplotlib.pyplot as plt

    colours = {"jaxnorm": "#0b6e4f", "Flax": "#e09f3e", "PyTorch": "#9aa5b1"}
    figure, panels = plt.subplots(
        1, len(results), figsize=(11, 4), squeeze=False, layout="constrained"
    )
    for panel, (dtype, times) in zip(panels[0], results.items(), strict=True):
        layers = [layer for layer in CHARTED if any(case.layer == layer for case in times)]
        for i, (name, colour) in enumerate(colours.items()):
            for position, layer in enumerate(layers):
                ratios = [
                    t[name] / t["floor"] for c, t in times.items() if c.layer == layer and name in t
                ]
                if ratios:
                    height, label = statistics.geometric_mean(ratios), None if position else name
                    bar = panel.bar(
                        position + 0.3 * (i - 1), height, 0.3, color=colour, label=label
                    )
                    panel.bar_label(bar, fmt="%.0f" if height >= 10 else "%.1f", fontsize=7.5)
        panel.set_yscale("log")
        panel.set_ylim(bottom=0.5)
        panel.yaxis.set_major_formatter("{x:g}")
        panel.axhline(1, color="black", linewidth=0.6, zorder=0)
        panel.set_xticks(range(len(layers)), layers)
        panel.set_title(f"{dtype}, forward and backward")
        panel.spines[["top", "right"]].set_visible(False)
    panels[0, 0].set_ylabel("time over the memory floor (lower is better)")
    panels[0, 0].legend(frameon=False, loc="upper left")
    figure.savefig(path, dpi=130)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    dtypes = ["float32", "bfloat16", "float16"]
    parser.add_argument("--dtype", nargs="+", choices=dtypes, default=dtypes[:2])
    parser.add_argument(
        "--passes", nargs="+", choices=["forward", "both"], default=["both", "forward"]
    )
    parser.add_argument(
        "--awkward", action="store_true", help="tiny, narrow and odd shapes instead"
    )
    parser.add_argument("--only", default="", metavar="REGEX", help="cases whose label matches")
    parser.add_argument("--no-torch", dest="torch", action="store_false", help="leave PyTorch out")
    parser.add_argument("--compile", action="store_true", help="time torch.compile too")
    parser.add_argument("--rounds", type=int, default=9, help="turns that each contender gets")
    parser.add_argument("--megabytes", type=float, help="resize each batch to this input size")
    parser.add_argument("--chart", type=Path, help="draw forward plus backward into this image")
    args = parser.parse_args()
    everything = cases.AWKWARD if args.awkward else cases.STANDARD
    args.cases = [case for case in everything if re.search(args.only, str(case))]
    if not args.cases or args.rounds < 1 or (args.chart and "both" not in args.passes):
        parser.error("nothing to measure: check --only, --rounds and --passes")
    timing.restart_with_allocator_settings()
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the card
    if args.torch and importlib.util.find_spec("torch") is None:
        print('PyTorch is left out. Install it with: pip install ".[torch]"')
        args.torch = False
    args.compile &= args.torch
    args.tokamax = importlib.util.find_spec("tokamax") is not None
    if args.megabytes is None and jax.default_backend() == "gpu":
        args.megabytes = GPU_MEGABYTES
    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}, {os.cpu_count()} CPU cores")
    for passes in args.passes:
        results = {dtype: table(dtype, passes == "both", args) for dtype in args.dtype}
        if args.chart and passes == "both":
            draw_chart(results, args.chart)


if __name__ == "__main__":
    main()
