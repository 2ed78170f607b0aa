"""`fuse`, `audit` and their like, for a function or for a model of any framework."""
