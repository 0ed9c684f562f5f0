"""What `predict` and `search` answer, for a terminal and as rows of a table."""

from collections.abc import Mapping, Sequence
from typing import Any

from feature_extraction.common.errors import shown
from hidc_tce_jax.data.labels import PAIR_COLUMNS
from hidc_tce_jax.data.names import fold
from hidc_tce_jax.model.outputs import (
    PRODUCT_KEYS,
    answer_rows,
    answered_values,
    cells_to_review,
    combination_text,
)
from hidc_tce_jax.reporting.tables import Rows
from hidc_tce_jax.scoring.spec import ModelSpec

Answers = Sequence[Mapping[str, Any]]

MATCH_COLUMNS = ("image", "rank", "score")
_LONGEST_PATH = 4096


def prediction_mark(spec: ModelSpec) -> list[str]:
    """Returns the first titles of a table of predictions, by which an earlier one is known."""
    if not spec.vocabulary.is_pairs:
        first = spec.vocabulary.titles[0]
        return ["image", first, f"{first}_probability"]
    titles = spec.vocabulary.titles if spec.settings.data.columns else PAIR_COLUMNS
    return ["image", "rank", *titles, "score", "seen"]


def prediction_words(spec: ModelSpec) -> list[str]:
    """Returns the words of which the further columns' titles are made."""
    words = "probability", "accepted", "familiar", "combination", "seen", "review"
    return [*spec.vocabulary.titles, *words, *PRODUCT_KEYS]


def format_predictions(answers: Answers) -> str:
    lines = []
    for answer in answers:
        title = shown(answer.get("product_id", answer["image"]), _LONGEST_PATH)
        if len(answer.get("images", ())) > 1:
            title += f" ({len(answer['images'])} photos)"
        lines.append(title + _verdict(answer))
        for prediction in answer.get("predictions", ()):
            kind = "seen" if prediction["seen"] else "unseen"
            pair = f"{shown(prediction['attribute'])} + {shown(prediction['object'])}"
            numbers = f"{prediction['score']:10.3f}  {prediction['probability']:6.1%}"
            lines.append(f"{numbers}  {kind:<6}  {pair}")
        if "predictions" not in answer:
            width, whole = max(map(len, map(shown, answer["columns"]))), answer["combination"]
            for name, ranked in answer["columns"].items():
                likely = ranked[:1] + [
                    entry for entry in ranked[1:] if entry["probability"] >= 0.01
                ]
                values = (f"{shown(entry['value'])} {entry['probability']:.0%}" for entry in likely)
                lines.append(f"  {shown(name):<{width}}  {', '.join(values)}")
            about = f"{whole['probability']:.0%}, {'seen' if whole['seen'] else 'unseen'}"
            lines.append(f"  Together ({about}): {shown(combination_text(answer), _LONGEST_PATH)}")
    return "\n".join(lines)


def _verdict(answer: Mapping[str, Any]) -> str:
    if "accepted" not in answer:
        return ""
    if not answer["familiar"]:
        return "  [review: unlike the training images]"
    if answer["accepted"]:
        return "  [accepted]"
    doubtful = ", ".join(map(shown, cells_to_review(answer)))
    return (
        f"  [review: {doubtful}]" if doubtful else "  [each column accepted, but not all together]"
    )


def format_matches(answers: Answers) -> str:
    return "\n".join(
        f"{hit['score']:7.3f}  {shown(hit['image'], _LONGEST_PATH)}" for hit in answers
    )


def prediction_rows(spec: ModelSpec, answers: Answers) -> Rows:
    for row in _pair_rows(spec, answers) if spec.vocabulary.is_pairs else answer_rows(answers):
        yield [("yes" if cell else "no") if isinstance(cell, bool) else cell for cell in row]


def _pair_rows(spec: ModelSpec, answers: Answers) -> Rows:
    """Yields the header, and a row for each image and pair. The best pair has the verdict."""
    header, titles = [*prediction_mark(spec), "probability"], spec.vocabulary.titles
    verdicts = ["accepted", "familiar"] if "accepted" in answers[0] else []
    keys = ["probability", "accepted"] if verdicts else []
    # Programs read "attribute" and "object", so the user's own titles come after them.
    repeated = [n for n, title in enumerate(titles) if fold(title) not in map(fold, header)]
    judged = [f"{name}_{key}" for name in header[2:4] for key in keys]
    products = [key for key in PRODUCT_KEYS if key in answers[0]]
    yield header + verdicts + judged + [titles[n] for n in repeated] + products
    for answer in answers:
        verdict = [answer[key] for key in verdicts]
        verdict += [entry.get(key) for entry in answered_values(answer).values() for key in keys]
        for rank, best in enumerate(answer["predictions"], start=1):
            pair = best["attribute"], best["object"]
            first = answer["image"], rank, *pair, best["score"], best["seen"], best["probability"]
            yield [
                *first,
                *(cell if rank == 1 else None for cell in verdict),
                *(pair[n] for n in repeated),
                *map(answer.get, products),
            ]


def match_rows(answers: Answers) -> Rows:
    yield MATCH_COLUMNS
    for rank, hit in enumerate(answers, start=1):
        yield [hit["image"], rank, hit["score"]]
