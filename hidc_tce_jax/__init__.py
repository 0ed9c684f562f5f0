"""Compositional zero-shot learning in JAX. The names in `__all__` are the public interface."""

from feature_extraction import InputError
from hidc_tce_jax.config_files import load_config
from hidc_tce_jax.evaluation.score_files import evaluate_scores
from hidc_tce_jax.inference.predictor import load_model
from hidc_tce_jax.reports import write_report
from hidc_tce_jax.sweeps import run_sweep
from hidc_tce_jax.training.loop import train_and_evaluate
from hidc_tce_jax.training.trained import evaluate_run

__all__ = [
    "InputError",
    "evaluate_run",
    "evaluate_scores",
    "load_config",
    "load_model",
    "run_sweep",
    "train_and_evaluate",
    "write_report",
]
