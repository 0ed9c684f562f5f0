import pytest

from hidc_tce_jax.reproduction.cells import plan_cells


@pytest.fixture(scope="session")
def cells():
    """The shipped presets' cells. Tests must not change them."""
    return plan_cells()
