"""What `predict` answers, as a row for each image: in a table, a DataFrame or an array."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from feature_extraction.common.errors import InputError, suggest

Answer = Mapping[str, Any]

PRODUCT_KEYS = ("product_id", "row")  # An answer for a table's product has these.
_OUTPUTS = ("dicts", "labels", "pandas", "polars")


def check_output(output: str) -> None:
    if output not in _OUTPUTS:
        raise InputError(f"output cannot be {output!r}. {suggest(str(output), _OUTPUTS)}")


def best_combination(answer: Answer) -> tuple[list[Any], Answer]:
    """Returns its cells, and what has its `probability` and `seen`. It may be ruled out."""
    if "combination" in answer:
        return list(answer["combination"]["values"].values()), answer["combination"]
    best: Answer = next(iter(answer["predictions"]), {})
    return [best.get("attribute"), best.get("object")], best


def combination_text(answer: Answer) -> str:
    cells = filter(None, best_combination(answer)[0])
    return " + ".join(cell if isinstance(cell, str) else ";".join(cell) for cell in cells)


def answered_values(answer: Answer) -> dict[str, Any]:
    """Returns each column's likeliest value. A model of pairs answers with its best pair's."""
    if "predictions" not in answer:
        return {name: ranked[0] for name, ranked in answer["columns"].items()}
    return {
        name: next((entry for entry in ranked if entry["value"] == value), {"value": value})
        for (name, ranked), value in zip(
            answer["columns"].items(), best_combination(answer)[0], strict=True
        )
    }


def cells_to_review(answer: Answer) -> list[str]:
    """Returns the columns that are not accepted, by themselves or as part of the combination."""
    entries = {} if answer["accepted"] else answered_values(answer)
    return [name for name, entry in entries.items() if not entry.get("accepted")]


def answer_rows(answers: Sequence[Answer]) -> Iterator[list[Any]]:
    """Yields the header, and a row for each answer."""
    verdicts = ["accepted", "familiar"] if "accepted" in answers[0] else []
    keys = ["value", "probability", *verdicts[:1]]
    products = [key for key in PRODUCT_KEYS if key in answers[0]]
    titles = [
        f"{name}_{key}" if n else name
        for name in answers[0]["columns"]
        for n, key in enumerate(keys)
    ]
    review = ["review"] if verdicts else []
    yield ["image", *titles, "combination", "probability", "seen", *verdicts, *review, *products]
    for answer in answers:
        row = [answer["image"]]
        row += [entry.get(key) for entry in answered_values(answer).values() for key in keys]
        row += (
            combination_text(answer),
            *map(best_combination(answer)[1].get, ("probability", "seen")),
        )
        if verdicts:
            row += *map(answer.get, verdicts), ";".join(cells_to_review(answer))
        yield [*row, *map(answer.get, products)]


def as_frame(answers: Sequence[Answer], library: str, images: Any) -> Any:
    """Returns `answer_rows` as a DataFrame. That of pandas has the images' index, if it fits."""
    import narwhals

    columns: dict[str, Any] = {}
    for title, *cells in zip(*answer_rows(answers), strict=True):
        while title in columns:  # A label column may be called "seen".
            title += "_"
        columns[title] = cells
    try:
        frame = narwhals.from_dict(columns, backend=library).to_native()  # type: ignore[arg-type]
    except ImportError as error:
        raise InputError(f"output={library!r} needs {library}. Install it with pip.") from error
    if library == "pandas" and hasattr(images, "iloc") and len(images) == len(frame):
        frame.index = images.index
    return frame


def as_labels(answers: Sequence[Answer], classes: Mapping[str, Any]) -> np.ndarray:
    """Returns the best combinations. One column gives one dimension, in the types of `classes`."""
    rows = [best_combination(answer)[0] for answer in answers]
    if len(rows[0]) == 1 and isinstance(rows[0][0], str):
        return np.array([classes.get(value, value) for (value,) in rows])
    labels = np.fromiter((cell for row in rows for cell in row), object).reshape(len(rows), -1)
    return labels[:, 0] if labels.shape[1] == 1 else labels
