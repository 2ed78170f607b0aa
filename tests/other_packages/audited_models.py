"""The audit and the labels on models that were written elsewhere."""

import re

from flax.traverse_util import flatten_dict
from their_models import MODELS, X

import jaxnorm

# The modules that each model's source makes from a norm's class, and their parameters.
NORMS = {
    "Llama": r"(input_layernorm|post_attention_layernorm|norm)/weight",
    "Gemma": r"(input_layernorm|post_attention_layernorm|norm)/weight",
    "T5": r"(layer_norm|final_layer_norm)/weight",
    "BERT": r"LayerNorm/(scale|bias)",
    "RecurrentGemma": r"layers_1/scale",
    "U-Net": r"(norm|norm1|norm2|norm3|conv_norm_out)/(scale|bias)",
}
FINDINGS = {("RecurrentGemma", "float16"): ["overflow"]}


def expected_label(name, path):
    if not re.search(f"/{NORMS[name]}$", path):
        return "other"
    return "norm_bias" if path.endswith("bias") else "norm_scale"


for name, (build, norms) in MODELS.items():
    for dtype in ("float32", "bfloat16", "float16"):
        variables, apply = build(dtype)
        report = jaxnorm.audit(apply, variables, X.astype(dtype))
        print("==", name, dtype, report, sep="\n")
        kinds = [finding.kind for finding in report.findings]
        assert kinds == FINDINGS.get((name, dtype), [])
        labels = flatten_dict(jaxnorm.param_labels(apply, variables, X.astype(dtype)), sep="/")
        assert labels == {path: expected_label(name, path) for path in labels}
        assert list(labels.values()).count("norm_scale") == norms
        assert sum(len(row.parameters) for row in report.rows) == len(labels) - list(
            labels.values()
        ).count("other")

# That finding is real: a norm ignores the size of its input, but this one returns zeros.
variables, apply = MODELS["RecurrentGemma"][0]("float16")
assert apply(variables, X).any(-1).all() and not apply(variables, X * 1000).any()

for name, (build, _) in MODELS.items():
    if name != "U-Net":  # which takes minutes
        variables, apply = build("float32")
        report = jaxnorm.verify(apply, variables, X)
        print("==", name, report, sep="\n")
        assert not report.findings
        assert all(max(row.error, row.fused_error) < 1e-5 for row in report.rows)
