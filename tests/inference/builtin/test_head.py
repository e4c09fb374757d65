import jax.numpy as jnp
import numpy as np
import pytest

from marin_dagster.inference.builtin.head import Head
from marin_dagster.inference.served import Request
from marin_dagster.models.tiles import untiled

# The last token is padding: the likeliest, and unknown to the tokenizer.
PROBABILITIES = np.array([0.1, 0.6, 0.3, 1.0]) / 2
HEAD = Head(jnp.log(PROBABILITIES)[None].astype(jnp.float32), known=3)


@pytest.mark.parametrize(
    ("options", "shares"),
    [
        ({"temperature": 0}, [0, 1, 0]),
        ({"temperature": 1}, [0.1, 0.6, 0.3]),
        ({"temperature": 0.5}, [1 / 46, 36 / 46, 9 / 46]),
        ({"temperature": 1, "top_k": 2}, [0, 2 / 3, 1 / 3]),
        ({"temperature": 1, "top_p": 0.7}, [0, 2 / 3, 1 / 3]),
        ({"temperature": 1, "top_p": 0.5}, [0, 1, 0]),
        ({"temperature": 1, "top_k": 2, "top_p": 0.65}, [0, 1, 0]),
    ],
)
def test_draws_follow_the_distribution_and_are_scored_by_the_models_own(options, shares):
    requests = [Request(tokens=(1,), max_tokens=1, seed=index // 64 << 32, **options) for index in range(4096)]
    tokens, scores = HEAD.choose(np.ones((4096, 1), np.float32), requests, [index % 64 for index in range(4096)])
    drawn = np.bincount(tokens, minlength=3) / 4096
    np.testing.assert_allclose(drawn, shares, atol=0.025)
    assert (drawn > 0).tolist() == [share > 0 for share in shares]
    np.testing.assert_allclose(scores.logprobs, np.log(PROBABILITIES)[tokens], atol=1e-6)


def test_alternatives_and_entropy():
    scores = HEAD.score(np.ones((300, 1), np.float32), [3, 0] * 150, top=2)
    assert scores.is_greedy.tolist() == [True, False] * 150
    assert scores.top_ids.tolist() == [[3, 1]] * 300
    np.testing.assert_allclose(scores.top_logprobs, np.log([[0.5, 0.3]] * 300), atol=1e-6)
    np.testing.assert_allclose(scores.entropy, -np.sum(PROBABILITIES * np.log(PROBABILITIES)), atol=1e-6)


@pytest.mark.parametrize("rows", [8, 300, 600])
def test_a_head_in_tiles_scores_as_the_plain_matrix_does(rows):
    rng = np.random.default_rng(0)
    matrix, hidden = (rng.normal(size=shape).astype(np.float32) for shape in ((5, 192), (rows, 5)))
    head, targets, logits = Head(jnp.asarray(matrix), 192), rng.integers(0, 192, rows), hidden @ matrix
    expected = logits[np.arange(rows), targets] - np.log(np.exp(logits).sum(axis=1))
    np.testing.assert_allclose(head.score(hidden, targets, 0).logprobs, expected, atol=1e-5)
    assert head.matrix.ndim == 3
    assert (untiled(head.matrix) == matrix).all()
