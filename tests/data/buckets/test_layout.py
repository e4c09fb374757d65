from hypothesis import given
from hypothesis import strategies as st

from marin_dagster.core.names import is_name
from marin_dagster.data.buckets.layout import TAIL, merge_cells, shard_runs

AWKWARD = [None, 7, -7, "7", "Web", "web", "web-q1", "_tail", "_none", "../x", "", "狐", "猫", "x" * 200]
CELLS = st.dictionaries(st.tuples(st.sampled_from(AWKWARD), st.integers(0, 4)), st.integers(1, 100), min_size=1)


def merged(tokens, min_tokens):
    return merge_cells(tokens, min_tokens, by_domain=True, by_quality=True)


def test_the_smallest_bucket_joins_its_smaller_neighbour():
    tokens = {("a", level): size for level, size in enumerate([50, 3, 20, 30, 9])} | {
        ("b", 0): 2,
        ("b", 4): 3,
        (1, 2): 4,
    }
    assert merged(tokens, 10) == {
        "a-q0": [("a", 0)],
        "a-q1-2": [("a", 1), ("a", 2)],
        "a-q3-4": [("a", 3), ("a", 4)],
        TAIL: [(1, 2), ("b", 0), ("b", 4)],
    }


@given(CELLS, st.integers(0, 200))
def test_every_cell_is_in_one_bucket_that_is_large_enough(tokens, min_tokens):
    buckets = merged(tokens, min_tokens)
    assert sorted(map(repr, (cell for cells in buckets.values() for cell in cells))) == sorted(map(repr, tokens))
    assert list(buckets.items()) == list(merged(dict(reversed(tokens.items())), min_tokens).items())
    for label, cells in buckets.items():
        assert is_name(label) and label == label.lower() and "/" not in label
        if label == TAIL:
            assert all(sum(tokens.get((domain, level), 0) for level in range(5)) < min_tokens for domain, _ in cells)
        else:
            (domain, low), (_, high) = cells[0], cells[-1]
            assert cells == [(domain, level) for level in range(low, high + 1) if (domain, level) in tokens]
            assert sum(tokens[cell] for cell in cells) >= min_tokens


@given(st.lists(st.integers(1, 50), min_size=1), st.integers(1, 100))
def test_only_a_sole_shard_is_small(sizes, target):
    runs = shard_runs(sizes, target)
    assert [index for run in runs for index in run] == list(range(len(sizes)))
    for total in (sum(sizes[run.start : run.stop]) for run in runs):
        assert min(target, sum(sizes)) <= total < 2 * target + max(sizes)
