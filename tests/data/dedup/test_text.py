import random
import unicodedata

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from marin_dagster.data.dedup.compare import Text
from marin_dagster.data.dedup.minhash import BINS, band_keys, band_rows, signatures
from marin_dagster.data.dedup.words import Words
from tests.data.dedup.planting import WORDS, edited, prose


def hashes(text):
    return Words([text]).hashes.tolist()


def test_case_punctuation_and_unicode_form_do_not_count():
    plain = hashes("élan vital 42 привет ok が")
    assert len(set(plain)) == 6
    assert hashes(unicodedata.normalize("NFD", "“ÉLAN—vital”,\r\n４２…\u00a0Привет 🙂 OK!が")) == plain


def test_every_letter_of_a_long_word_counts():
    word = "donaudampfschifffahrtskapitaen"
    assert len({hashes(word[:index] + "x" + word[index + 1 :])[0] for index in range(len(word))}) == len(word)


@given(st.lists(st.text(st.sampled_from("ab é漢ก,\n\u0301") | st.characters(codec="utf-8"), max_size=90), max_size=5))
def test_a_text_is_read_and_signed_the_same_in_any_company(texts):
    words, (signed, table) = Words(texts), signatures(texts)
    together = dict(zip(signed.tolist(), table.tolist(), strict=True))
    for index, text in enumerate(texts):
        assert words.hashes[words.offsets[index] : words.offsets[index + 1]].tolist() == hashes(text)
        assert signatures([text])[1].tolist() == ([together[index]] if len(hashes(text)) >= 5 else [])


def test_similarity_is_the_jaccard_of_word_5_grams():
    rng = random.Random(1)
    first = " ".join(rng.choices(WORDS[:30], k=400))
    second = edited(rng, first, 0.05)
    one, other = ({*zip(*(text.split()[shift:] for shift in range(5)), strict=False)} for text in (first, second))
    assert Text(first).similarity(Text(second)) == len(one & other) / len(one | other)


@pytest.mark.parametrize("length", [25, 1500])
def test_signatures_estimate_similarity_without_bias(length):
    rng = random.Random(length)
    pairs = [(text, edited(rng, text, 0.04)) for text in (prose(rng, length) for _ in range(150))]
    first, second = (signatures(texts)[1] for texts in zip(*pairs, strict=True))
    errors = (first == second).mean(axis=1) - [Text(one).similarity(Text(other)) for one, other in pairs]
    assert abs(errors.mean()) < 0.012
    assert errors.std() < 1.3 * (0.25 / BINS) ** 0.5
    strangers = band_keys(first, band_rows(0.7))
    assert len(np.unique(strangers)) == strangers.size


@pytest.mark.parametrize(("words", "is_passage"), [(30, False), (50, True)])
@pytest.mark.parametrize("place", [0, 300, 600])
def test_a_passage_is_found_anywhere(words, is_passage, place):
    rng = random.Random(place)
    template = prose(rng, 600).split()
    one, other = (Text(" ".join([*template[:place], prose(rng, words), *template[place:]])) for _ in range(2))
    assert bool(len(one.own_passage(other, 50))) == is_passage


def test_a_passage_counts_although_it_quotes_the_template_or_is_mostly_symbols():
    rng = random.Random(2)
    template = prose(rng, 600).split()
    quoting = " ".join(" ".join([*template[start : start + 6], prose(rng, 4)]) for start in range(0, 500, 100))
    code = "\n".join(f"{a} = {b} + {c}" for a, b, c in (rng.sample(WORDS, 3) for _ in range(10)))
    for passage in (quoting, code):
        assert len(Text(" ".join([*template, passage])).own_passage(Text(" ".join(template)), 50))


def test_moved_paragraphs_are_no_passage():
    rng = random.Random(3)
    paragraphs = [prose(rng, 100) for _ in range(6)]
    assert not len(Text("\n".join(paragraphs[::-1])).own_passage(Text("\n".join(paragraphs)), 50))
