"""`python -m jaxnorm --check`: whether the layers are right on this machine, and how fast."""
