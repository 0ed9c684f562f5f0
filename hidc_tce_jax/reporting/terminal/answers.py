"""What `predict` and `retrieve` answer, for a terminal and as rows of a table."""

from collections.abc import Mapping, Sequence
from typing import Any

from feature_extraction.common.errors import shown
from hidc_tce_jax.reporting.tables import Rows

Answers = Sequence[Mapping[str, Any]]

# An earlier table is known by these. More follow them.
PREDICTION_COLUMNS = ("image", "rank", "attribute", "object", "score", "seen")
MATCH_COLUMNS = ("image", "rank", "score")
_COLUMNS = ("attribute", "object")
_LONGEST_PATH = 4096


def format_predictions(answers: Answers) -> str:
    lines = []
    for answer in answers:
        lines.append(shown(answer["image"], _LONGEST_PATH) + _verdict(answer))
        for prediction in answer["predictions"]:
            kind = "seen" if prediction["seen"] else "unseen"
            pair = f"{shown(prediction['attribute'])} + {shown(prediction['object'])}"
            numbers = f"{prediction['score']:10.3f}  {prediction['probability']:6.1%}"
            lines.append(f"{numbers}  {kind:<6}  {pair}")
    return "\n".join(lines)


def _verdict(answer: Mapping[str, Any]) -> str:
    if "accepted" not in answer:
        return ""
    if answer["accepted"]:
        return "  [accepted]"
    if not answer["familiar"]:
        return "  [review: unlike the training images]"
    sure = [name for name, best in answer["columns"].items() if best and best[0]["accepted"]]
    return f"  [review; {' and '.join(sure)} accepted]" if sure else "  [review]"


def format_matches(answers: Answers) -> str:
    return "\n".join(
        f"{hit['score']:7.3f}  {shown(hit['image'], _LONGEST_PATH)}" for hit in answers
    )


def prediction_rows(answers: Answers) -> Rows:
    """A verdict is about the best pair, so it stands in that row alone."""
    header = [*PREDICTION_COLUMNS, "probability"]
    if "accepted" in answers[0]:
        header += ["accepted", "familiar"]
        header += [f"{name}_{key}" for name in _COLUMNS for key in ("probability", "accepted")]
    yield header
    for answer in answers:
        for rank, prediction in enumerate(answer["predictions"], start=1):
            cells = {"image": answer["image"], "rank": rank, **prediction}
            if rank == 1 and "accepted" in answer:
                cells |= answer
                for name, (best,) in answer["columns"].items():
                    cells |= {f"{name}_{key}": value for key, value in best.items()}
            row = map(cells.get, header)
            yield [("no", "yes")[cell] if isinstance(cell, bool) else cell for cell in row]


def match_rows(answers: Answers) -> Rows:
    yield MATCH_COLUMNS
    for rank, hit in enumerate(answers, start=1):
        yield [hit["image"], rank, hit["score"]]
