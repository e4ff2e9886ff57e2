"""Scripts that make test checkpoints and compare Omni with diffusers."""
