import numpy as np

from tests.data.filters.prose import prose
from vaultgemma.data.filters import duplicates
from vaultgemma.data.filters.settings import FilterConfig


def near(first, second, **settings):
    sketches = np.stack([duplicates.sketch(first), duplicates.sketch(second)])
    keys = duplicates.band_keys(sketches)
    return (keys[0] == keys[1]).any() and duplicates.are_near(sketches[:1], sketches[1:], FilterConfig(**settings))[0]


def test_the_exact_key_ignores_only_white_space():
    assert duplicates.exact_key(" Mg  2.0\r\n") == duplicates.exact_key("Mg\u00a02.0")
    assert len({duplicates.exact_key(text) for text in ("Mg 2.0", "mg 2.0", "Mg 2 0", "Mg2.0", "Mg -2.0")}) == 5


def test_agreement_estimates_the_jaccard_similarity():
    errors = []
    for seed in range(60):
        shared = prose(20 + 15 * seed, seed)
        texts = [f"{shared} {prose(60, 100 * side + seed)}" for side in (1, 2)]
        first, second = ({tuple(t[i : i + 3]) for i in range(len(t) - 2)} for t in map(str.split, texts))
        jaccard = len(first & second) / len(first | second)
        agreement = np.mean(duplicates.sketch(texts[0]) == duplicates.sketch(texts[1]))
        errors.append((agreement - jaccard - (1 - jaccard) / 256) / np.sqrt(jaccard * (1 - jaccard) / 256))
    assert abs(np.mean(errors)) < 0.4
    assert np.std(errors) < 1.25


def test_light_edits_are_near_and_shared_halves_are_not():
    text = prose(200)
    assert near(text, text.upper().replace(" ", ",\n"), near_similarity=1)
    assert near(text, f"Copied forward. {text} Signed today.")
    assert not near(text, f"{text} {prose(20, 1)}", near_similarity=0.99)
    assert not near(text, f"{prose(100)} {prose(100, 1)}")


def test_text_without_spaces_is_compared_by_character():
    text = "".join(map(chr, range(0x4E00, 0x4F00)))
    assert near(text, text[:100] + "的" + text[100:])


def test_short_notes_that_differ_at_all_are_not_near():
    for pair in [("HIV +", "HIV -"), ("BP 120/80", "BP 120/90"), ("+", "-"), ("Na < 135", "Na > 135")]:
        assert not near(*pair)
    assert near("None.", "NONE. ")


def test_bands_do_not_collide_with_each_other():
    keys = duplicates.band_keys(np.zeros((3, duplicates.SKETCH_BYTES), np.uint8))
    assert (keys.shape, keys.dtype) == ((3, duplicates.BANDS), np.uint64)
    assert len(np.unique(keys)) == duplicates.BANDS
    assert duplicates.band_keys(np.zeros((0, duplicates.SKETCH_BYTES), np.uint8)).shape == (0, duplicates.BANDS)
