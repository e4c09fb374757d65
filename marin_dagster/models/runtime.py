"""Process-wide JAX settings."""

import jax

from marin_dagster.core.home import home


def configure_jax() -> None:
    if jax.config.jax_compilation_cache_dir is None:
        jax.config.update("jax_compilation_cache_dir", str(home() / "compiled"))
