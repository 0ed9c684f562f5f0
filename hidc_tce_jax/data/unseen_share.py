"""How likely the next image from the same source is to show a pair that training did not have."""

import collections
from collections.abc import Mapping

from hidc_tce_jax.data.labels import BLANK, Labels, kinds_of


def estimate_unseen_share(labels: Labels, groups: Mapping[str, str]) -> float:
    """Good and Turing's estimate: the share of rows whose pair training would lack without their
    group. Test labels are not read: the validation set's share stands for all held-out rows.
    Rows with a blank cell do not count."""
    train = labels.splits["train"]
    owners = collections.defaultdict(list)
    for file, ids in zip(train.files, train.labels.tolist(), strict=True):
        if BLANK not in ids:
            owners[*ids].append(groups.get(file) or (file,))
    unseen: float = sum(len(own) for own in owners.values() if len(set(own)) == 1)
    rows: float = sum(map(len, owners.values()))
    held_out = len(labels.files()) - len(train.files)
    if val := labels.splits.get("val"):
        kinds = kinds_of(val.labels, train.pairs)
        unseen += held_out * kinds["unseen"].mean()
        rows -= held_out * kinds["partial"].mean()
    return float((unseen + 1) / (rows + held_out + 2))  # Laplace's rule: never 0 or 1.
