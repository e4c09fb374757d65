import jax.numpy as jnp
import numpy as np
import pytest

from marin_dagster.models.grug import GrugMoeModel


@pytest.fixture(scope="session")
def random_model():
    """Makes a model in which every weight matters, unlike a fresh one with its zero gates and unit gains."""

    def make(config):
        rng = np.random.default_rng(0)

        def draw(name, blank):
            return jnp.asarray(rng.normal(name.endswith("gain"), 0.2, blank.shape).astype(np.float32))

        return GrugMoeModel.blank(config).map_weights(draw)

    return make
