"""End-to-end tests of `omni-launch`."""
