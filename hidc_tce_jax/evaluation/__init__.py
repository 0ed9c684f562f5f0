"""Scores, to a summary for each image, to curves, to the protocols' figures."""
