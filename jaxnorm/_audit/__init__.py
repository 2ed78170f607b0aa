"""What `audit`, `verify` and `param_labels` learn of a program. `fuse` runs none of this."""
