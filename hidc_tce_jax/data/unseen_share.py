"""How likely the next image from the same source is to show a pair that training did not have."""

import collections
from collections.abc import Mapping

from hidc_tce_jax.data.labels import Labels, rows_of


def estimate_unseen_share(labels: Labels, groups: Mapping[str, str]) -> float:
    """Good and Turing's estimate: the share of rows whose pair training would lack without their
    group. Test labels are not read: the validation set's share stands for all held-out rows."""
    train, rows = labels.splits["train"], len(labels.files())
    owners = collections.defaultdict(list)
    for file, (a, o) in zip(train.files, train.labels.tolist(), strict=True):
        owners[a, o].append(groups.get(file) or (file,))
    unseen: float = sum(len(own) for own in owners.values() if len(set(own)) == 1)
    if val := labels.splits.get("val"):
        unseen += (rows - len(train.files)) * (rows_of(val.labels, train.pairs) < 0).mean()
    return float(unseen + 1) / (rows + 2)  # Laplace's rule, so that it is never 0 or 1.
