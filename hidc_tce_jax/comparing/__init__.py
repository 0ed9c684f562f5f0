"""Trains several configs on the same splits, for one table. See docs/comparing.md."""
