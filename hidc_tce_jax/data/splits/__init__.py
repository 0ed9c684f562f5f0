"""Splits into training, validation and test. See docs/splits.md."""
