"""All that training changes, as one tree."""

from typing import Any, NamedTuple

from feature_extraction.tuning import Arrays
from hidc_tce_jax.scoring.scorer import Weights

METHOD, BACKBONE = "method", "backbone"


class TrainState(NamedTuple):
    """Each field is keyed by METHOD, and by BACKBONE if any of the backbone's arrays train.

    An array's path, such as `params.backbone.blocks.9.fc1.bias`, is its name in a checkpoint.
    """

    params: dict[str, Any]
    buffers: dict[str, Any]  # Constants and running statistics.
    opt_state: Any = None

    @classmethod
    def create(cls, weights: Weights, backbone: Arrays | None) -> "TrainState":
        params = {METHOD: weights.params} | ({BACKBONE: backbone} if backbone else {})
        return cls(params, {METHOD: weights.buffers})

    @property
    def weights(self) -> Weights:
        """Returns the method's arrays, in the form that a `Scorer` takes."""
        return Weights(self.params[METHOD], self.buffers[METHOD])

    @property
    def backbone(self) -> Arrays:
        """Returns the backbone's arrays that train. A frozen run has none."""
        return self.params.get(BACKBONE, {})

    def with_weights(self, weights: Weights) -> "TrainState":
        params = self.params | {METHOD: weights.params}
        return TrainState(params, self.buffers | {METHOD: weights.buffers}, self.opt_state)

    def without_optimizer(self) -> "TrainState":
        return self._replace(opt_state=None)
