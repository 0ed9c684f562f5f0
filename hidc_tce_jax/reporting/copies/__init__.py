"""Copies of a user's table that differ from it only in some cells, one module a format."""
