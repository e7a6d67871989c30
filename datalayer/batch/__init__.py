"""Planned examples to padded arrays."""
