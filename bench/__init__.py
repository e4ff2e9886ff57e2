"""Measures Omni beside diffusers. Run `python -m bench --help`."""
