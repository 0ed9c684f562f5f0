"""Writes a model for use elsewhere: whole, as StableHLO or as ONNX."""
