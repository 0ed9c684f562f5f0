"""Compositional zero-shot learning in JAX. The names in `__all__` are the public interface."""

from typing import TYPE_CHECKING

from feature_extraction.common.lazy import lazy_names

if TYPE_CHECKING:
    from feature_extraction.common.errors import InputError
    from hidc_tce_jax.deployment.exporting import export_model
    from hidc_tce_jax.evaluation.score_files import evaluate_scores
    from hidc_tce_jax.model.model import Model, load_model
    from hidc_tce_jax.reporting.page.reports import write_report
    from hidc_tce_jax.runs.evaluate import evaluate_run
    from hidc_tce_jax.training.config_files import load_config
    from hidc_tce_jax.training.fitting import train_and_evaluate
    from hidc_tce_jax.training.grid_search import run_sweep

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
__getattr__ = lazy_names(
    __name__,
    {
        "InputError": "feature_extraction.common.errors",
        "Model": "hidc_tce_jax.model.model",
        "evaluate_run": "hidc_tce_jax.runs.evaluate",
        "evaluate_scores": "hidc_tce_jax.evaluation.score_files",
        "export_model": "hidc_tce_jax.deployment.exporting",
        "load_config": "hidc_tce_jax.training.config_files",
        "load_model": "hidc_tce_jax.model.model",
        "run_sweep": "hidc_tce_jax.training.grid_search",
        "train_and_evaluate": "hidc_tce_jax.training.fitting",
        "write_report": "hidc_tce_jax.reporting.page.reports",
    },
)


def __dir__() -> list[str]:
    return __all__
