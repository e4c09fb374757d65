"""Properties of the parts of the engine that need no model."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from marin_dagster.inference.builtin.forests import pack
from marin_dagster.inference.builtin.layouts import ForestLayout
from marin_dagster.inference.builtin.pages import PagePool
from marin_dagster.inference.text import TextStream


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=64).map(tuple), max_size=30))
def test_each_token_of_a_forest_sees_its_own_prefix_and_nothing_else(sequences):
    rows = list(pack(sequences, [8, 32, 64], 32))
    assert sorted(sequence for row in rows for sequence in row.paths) == sorted(set(sequences))
    for tokens, (positions, parents, ends), paths in rows:
        for sequence, path in paths.items():
            assert tuple(tokens[path]) == sequence
            assert positions[path].tolist() == list(range(len(path)))
            assert parents[path].tolist() == [-1, *path[:-1]]
            assert [key for key in range(len(tokens)) if key <= path[-1] < ends[key]] == path.tolist()


@pytest.mark.parametrize("window", [None, 20])
def test_attention_in_a_forest_reaches_a_shared_prefix_across_other_branches(window):
    rng = np.random.default_rng(0)
    sequences = [(1, 2, 3, *[4] * stem, *rng.integers(5, 99, 12).tolist()) for stem in (0, 70) for _ in range(14)]
    [row] = pack(sequences, [512], 512)
    q, k, v = rng.normal(size=(3, 1, 512, 1, 4)).astype(np.float32)
    attend = jax.jit(lambda forest, *heads: ForestLayout(forest, []).attend(*heads, scale=1.0, window=window))
    found = np.asarray(attend(row.forest, q, k, v))
    for path in row.paths.values():
        seen = path[-(window or 512) :]
        weights = np.exp(k[0, seen, 0] @ q[0, path[-1], 0])
        np.testing.assert_allclose(found[0, path[-1], 0], weights @ v[0, seen, 0] / weights.sum(), atol=1e-5)


def test_choices_share_their_question():
    [row] = pack([(question,) * 25 + (choice,) for question in (1, 2) for choice in range(3, 7)], [64], 64)
    assert len({index for path in row.paths.values() for index in path}) == 2 * 29


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 5)), max_size=60))
def test_a_page_in_use_is_never_overwritten_and_none_is_lost(actions):
    pool, held, content = PagePool(4), [], {}
    for is_wanted, number in actions:
        if not is_wanted and held:
            pool.release([held.pop(number % len(held))])
        elif (page := pool.share(key := bytes([number]))) is not None:
            assert content[page] == key
            held.append(page)
        elif pool.free:
            page = pool.take()
            assert page not in (0, *held)
            pool.publish(key, page)
            content[page] = key
            held.append(page)
        assert pool.free == 4 - len(set(held))


LETTERS = st.text("ab é語🙂", max_size=12)


@given(LETTERS, st.lists(LETTERS.map(lambda text: text[:3]), max_size=3), st.lists(st.integers(1, 5), min_size=1))
def test_streamed_text_is_the_whole_text_up_to_its_first_stop(text, stops, widths):
    tokens, rest = [], text.encode()
    while rest:
        width = widths[len(tokens) % len(widths)]
        tokens, rest = [*tokens, rest[:width]], rest[width:]
    stream = TextStream(lambda tokens: b"".join(tokens).decode(errors="replace"), [b"prompt"], stops)
    streamed, seen = "", b""
    for token in tokens:
        streamed, seen = streamed + stream.add(token), seen + token
        assert stream.stopped == any(stop and stop.encode() in seen for stop in stops)
        if stream.stopped:
            break
    known = seen.decode(errors="ignore")
    assert streamed + stream.finish() == known[: min((known.index(s) for s in stops if s and s in known), default=None)]


def test_a_leading_space_survives_a_vocabulary_that_drops_it():
    stream = TextStream(lambda tokens: "".join(tokens).removeprefix(" "), [" one"], [])
    assert [stream.add(" two"), stream.add(" three")] == [" two", " three"]
