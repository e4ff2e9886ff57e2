"""Trains and checks `demo`, the small Z-Image checkpoint embedded in the binary."""
