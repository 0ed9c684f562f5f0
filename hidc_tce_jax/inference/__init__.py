"""Uses a trained run on new images."""
