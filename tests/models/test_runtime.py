import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from marin_dagster.models.runtime import CompiledCache

PROGRAM = """
import jax, numpy
from marin_dagster.models.runtime import configure_jax

jax.jit(lambda x: x + 1)(1.0)  # A compilation beforehand must not switch the cache off.
configure_jax()
configure_jax()
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
print(jax.jit(lambda x: (x @ x).sum())(numpy.ones((3, 3))), events.count("/jax/compilation_cache/cache_hits"))
"""


def run(home, **settings):
    """Whether the program came from the cache. It must be right and silent either way."""
    env = {name: value for name, value in os.environ.items() if "CACHE" not in name or "JAX" not in name}
    env |= {"MARIN_HOME": str(home), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0", **settings}
    done = subprocess.run([sys.executable, "-c", PROGRAM], env=env, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    value, hits = done.stdout.split()
    assert value == "27.0"
    return hits == "1"


def test_a_second_process_hits_and_a_cut_entry_heals(tmp_path):
    assert not run(tmp_path)
    (entry,) = (tmp_path / "compiled").iterdir()
    entry.write_bytes(entry.read_bytes()[:200])
    assert not run(tmp_path)
    assert run(tmp_path)


def test_the_users_own_cache_is_left_alone(tmp_path):
    run(tmp_path / "home", JAX_COMPILATION_CACHE_DIR=str(tmp_path / "own"))
    assert any((tmp_path / "own").iterdir())
    assert not (tmp_path / "home").exists()


def test_a_home_that_cannot_be_made_costs_only_the_cache(tmp_path):
    (tmp_path / "file").touch()
    assert not run(tmp_path / "file" / "home")


def test_readers_see_one_whole_value_while_others_write(tmp_path):
    values = [bytes([i]) * 200_000 for i in range(4)]

    def write_and_read(value):
        cache = CompiledCache(tmp_path)
        for _ in range(20):
            cache.put("key", value)
            assert cache.get("key") in values

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write_and_read, values))
    assert [path.name for path in tmp_path.iterdir()] == ["key"]


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-1] + b"?"])
def test_a_damaged_entry_is_a_miss(tmp_path, damage):
    cache = CompiledCache(tmp_path)
    cache.put("key", b"program")
    (tmp_path / "key").write_bytes(damage((tmp_path / "key").read_bytes()))
    assert cache.get("key") is None


def test_the_files_used_longest_ago_are_evicted(tmp_path):
    cache = CompiledCache(tmp_path, max_bytes=2500)
    (tmp_path / "partial-left-by-a-kill").write_bytes(bytes(100))
    for key in "ab":
        cache.put(key, bytes(1000))
    for seconds, name in enumerate(["partial-left-by-a-kill", "a", "b"]):
        os.utime(tmp_path / name, (seconds, seconds))
    cache.get("a")
    cache.put("c", bytes(1000))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "c"]
