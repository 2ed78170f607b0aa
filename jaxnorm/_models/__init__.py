"""`fuse`, `audit` and `explain`, for a function or for a model of any framework."""
