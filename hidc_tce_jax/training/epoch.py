"""The trainer's earlier module path, which the methods' tests still import."""

from hidc_tce_jax.training.trainer import TrainData, Trainer

__all__ = ["TrainData", "Trainer"]
