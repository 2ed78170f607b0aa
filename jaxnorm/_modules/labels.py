"""The labels that `param_labels` gives."""

OTHER = "other"
NORM_LABELS = {"scale": "norm_scale", "bias": "norm_bias"}
