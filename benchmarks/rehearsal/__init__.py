"""A benchmark at its full size, on drawn pictures. docs/rehearsal.md describes it."""
