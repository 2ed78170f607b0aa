"""The public functions: argument checks, axis conventions and running statistics."""
