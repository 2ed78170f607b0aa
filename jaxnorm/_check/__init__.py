"""`python -m jaxnorm --check`: whether the layers and `fuse` are right here, and how fast."""
