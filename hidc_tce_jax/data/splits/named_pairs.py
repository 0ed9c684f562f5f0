"""Finds the pairs that `data.holdout_pairs` names."""

import collections
from collections.abc import Sequence

from feature_extraction.common.errors import InputError, shown, suggest
from hidc_tce_jax.data.labels import SEVERAL
from hidc_tce_jax.data.listing import Row
from hidc_tce_jax.data.names import fold

_GAPS = ("/", " ", "_", "+", " + ")
_MOST_SUGGESTED = 30


def find_named_pairs(text: str, rows: Sequence[Row]) -> list[tuple[str, ...]]:
    """Returns the combinations in text like `sketch/dog,photo/horse`. A label may hold any sign."""
    if not text.strip():
        return []
    names = {
        labels: [cell.replace(SEVERAL, ";") for cell in labels]
        for labels in sorted({row.labels for row in rows if all(row.labels)})
    }
    meanings = collections.defaultdict(set)
    for labels, cells in names.items():
        for gap in _GAPS:
            meanings[fold(gap.join(cells))].add(labels)
    pieces, named = text.split(","), list[tuple[str, ...]]()
    longest = 1 + max((spelling.count(",") for spelling in meanings), default=0)
    while pieces:
        ends = range(longest, 1, -1)
        end = next((end for end in ends if fold(",".join(pieces[:end])) in meanings), 1)
        name, pieces = ",".join(pieces[:end]).strip(), pieces[end:]
        if not name:
            continue
        if len(found := meanings.get(fold(name), set())) == 1:
            named += found
            continue
        spelt = [shown("/".join(names[labels])) for labels in sorted(found or names)]
        problem = f"could be {' or '.join(spelt)}."
        if not found:
            if (hint := suggest(name, spelt)).startswith("Choose") and spelt[_MOST_SUGGESTED:]:
                hint = f"Write it like {spelt[0]}."
            problem = f"no row has. {hint}"
        raise InputError(f"data.holdout_pairs has {shown(name)}, which {problem}")
    return list(dict.fromkeys(named))
