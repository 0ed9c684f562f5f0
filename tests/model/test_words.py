import pytest

from hidc_tce_jax import InputError
from hidc_tce_jax.data.labels import Vocabulary
from hidc_tce_jax.model.query import find_pairs, nearest
from hidc_tce_jax.reporting.terminal.answers import format_matches, format_predictions

OBJECTS = (
    "Boots.Ankle",
    "Boots.Mid-Calf",
    "Sandals",
    "Shoes.Sneakers.and.Athletic.Shoes",
    "运动鞋",
)
WORDS = Vocabulary.of_pairs(("Café au lait", "Red", "Suede", "red"), OBJECTS)


def test_case_and_spacing_count_only_between_labels_that_differ_in_nothing_else():
    pairs = [(" CAFE\u0301  au lait", "sandals"), ("Red", "Sandals"), ("red", "boots.ankle")]
    assert find_pairs(WORDS, pairs).tolist() == [[0, 2], [1, 2], [3, 0]]


@pytest.mark.parametrize(
    ("word", "wanted"),
    [
        ("sandles", OBJECTS[2:3]),
        ("sneakers", OBJECTS[3:4]),
        ("sneeker", OBJECTS[3:4]),
        ("boot", OBJECTS[:2]),
        ("calf boots", OBJECTS[1::-1]),
        ("鞋", OBJECTS[4:]),
        ("piano", ()),
        ("", ()),
    ],
)
def test_the_nearest_words(word, wanted):
    assert tuple(nearest(word, OBJECTS)) == wanted


def test_unknown_words_are_explained_together():
    with pytest.raises(InputError) as caught:
        find_pairs(WORDS, [("swede", "suede")])
    first, second = str(caught.value).splitlines()
    assert first.endswith("no attribute 'swede'. Nearest: Suede.")
    assert "no object 'suede'. That is one of its attributes. It knows Boots.Ankle, " in second


def test_control_characters_do_not_reach_the_terminal():
    name, spelt = "é\x1b[2J\n\x9b\udcff", r"é\x1b[2J\n\x9b\udcff"
    pair = {"attribute": name, "object": name, "score": 1.0, "seen": False, "probability": 0.25}
    assert format_predictions([{"image": name, "predictions": [pair]}]).splitlines() == [
        spelt,
        f"     1.000   25.0%  unseen  {spelt} + {spelt}",
    ]
    assert format_matches([{"image": name, "score": 1.0}]) == f"  1.000  {spelt}"
