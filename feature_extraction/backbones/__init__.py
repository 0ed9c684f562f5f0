"""Flax networks, each with its weight conversion beside it."""
