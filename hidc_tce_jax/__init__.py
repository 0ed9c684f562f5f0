"""Compositional zero-shot learning in JAX. The names in `__all__` are the public interface."""

from etils import epy

# Each name is imported when it is first used, since JAX takes a second.
with epy.lazy_api_imports(globals()):
    from feature_extraction.common.errors import InputError
    from hidc_tce_jax.deployment.export import export_model
    from hidc_tce_jax.evaluation.score_files import evaluate_scores
    from hidc_tce_jax.model.model import Model, load_model
    from hidc_tce_jax.reporting.page.reports import write_report
    from hidc_tce_jax.runs.evaluate import evaluate_run
    from hidc_tce_jax.training.config_files import load_config
    from hidc_tce_jax.training.grid_search import run_sweep
    from hidc_tce_jax.training.workflow import train_and_evaluate

__all__ = [
    "InputError",
    "Model",
    "evaluate_run",
    "evaluate_scores",
    "export_model",
    "load_config",
    "load_model",
    "run_sweep",
    "train_and_evaluate",
    "write_report",
]
