import pytest
from etils import epath

from hidc_tce_jax.checking.inputs import made_up_dataset
from hidc_tce_jax.methods import check_settings
from hidc_tce_jax.runs.folder import REFIT, fold_folder, read_sample, write_data
from hidc_tce_jax.scoring.spec import ModelSpec


@pytest.mark.parametrize("is_fold", [False, True])
def test_only_a_fold_is_without_a_training_sample(tmp_path, is_fold):
    run, dataset = epath.Path(tmp_path), made_up_dataset()
    folder = fold_folder(run, 1, 5) if is_fold else run / REFIT
    folder.mkdir(parents=True)
    write_data(folder, ModelSpec.plan(check_settings({"method": "linear"}), dataset), dataset)
    assert (read_sample(folder) is None) == is_fold
