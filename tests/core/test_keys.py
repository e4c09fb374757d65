import collections
import dataclasses
import enum
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import marin_dagster as md
from marin_dagster import Step, UserError, placement, plan
from marin_dagster.core.canonical import canonical
from marin_dagster.core.hashing import canonical_json
from marin_dagster.core.identity import Identifier
from tests.kinds import echo, write


def key(step):
    return Identifier().identify(step).key


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 2) | st.sampled_from([0.0, 1.0, 0.5, "", "1", "$set", b"1"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["a", "$dict", 1, None]), inner),
    max_leaves=6,
)


def strictly_equal(a, b):
    if type(a) is not type(b):
        return False
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(strictly_equal(a[name], b[name]) for name in a)
    return len(a) == len(b) and all(map(strictly_equal, a, b)) if isinstance(a, list) else a == b


@given(VALUES, VALUES)
def test_values_share_a_form_only_if_they_are_equal(a, b):
    assert (canonical_json(canonical(a, repr)) == canonical_json(canonical(b, repr))) == strictly_equal(a, b)


def test_placement_is_not_in_the_key():
    assert key(write("a")) == key(write("b/c", compute="cpu", retries=3, description="words"))


def test_stating_a_default_is_the_same_as_leaving_it_out():
    assert key(write("a")) == key(write("a", text="hello")) != key(write("a", text="other"))
    assert len({key(write("a", nonce=nonce)) for nonce in (0, 0.0, False, None)}) == 4


def test_the_order_of_a_dict_reaches_neither_the_key_nor_the_build(build):
    @md.step
    def first_key(ctx, table):
        return {"first": next(iter(table))}

    assert key(first_key("x", table={"b": 1, "a": 2})) == key(first_key("x", table={"a": 2, "b": 1}))
    assert build(first_key("x", table={"b": 1, "a": 2})).result == {"first": "a"}


class Colour(enum.Enum):
    RED = 1
    BLUE = 2


@dataclasses.dataclass(frozen=True)
class Settings:
    rate: float = 0.1
    threads: int = placement(1)


def test_nested_values_count():
    values = [Colour.RED, Colour.BLUE, 1, Settings(), Settings(0.2), np.arange(3), np.arange(3.0), {1}, float("inf")]
    assert len({key(echo("x", value=value)) for value in values}) == len(values)
    assert key(echo("x", value=Settings(threads=8))) == key(echo("x", value=Settings()))
    assert key(echo("x", value=np.float64(0.5))) == key(echo("x", value=0.5))


@pytest.mark.parametrize(
    ("value", "message"),
    [(object(), "no canonical form"), ([Path("data.txt")], r"Wrap it in Files"), (Settings(iter([])), r"`value.rate`")],
)
def test_a_value_with_no_canonical_form_is_an_error(value, message):
    with pytest.raises(UserError, match=message):
        key(echo("x", value=value))


def kind_with(**defaults):
    namespace = {"kind": "grown", "version": 1, "__annotations__": dict.fromkeys(defaults, int), **defaults}
    return type("Grown", (Step,), {**namespace, "__module__": __name__, "build": lambda self, ctx: {"a": self.a}})


def test_adding_a_field_keeps_old_keys_while_it_holds_its_default():
    assert key(kind_with(a=1)("x")) == key(kind_with(a=1, b=2)("x")) != key(kind_with(a=1, b=2)("x", b=3))


def test_a_default_that_changes_under_a_stated_version_is_never_served_stale(build, store):
    build(kind_with(a=1)("x"))
    with pytest.raises(UserError, match="default of `a` changed from 1 to 5"):
        plan([kind_with(a=5)("x")], store)


@pytest.mark.parametrize("name", ["", "a b", "a//b", "../a", "/a", ".hidden", "a:b", "x" * 201, None])
def test_bad_names_are_refused(name):
    with pytest.raises(UserError, match="not a valid name"):
        write(name)


def test_an_input_of_the_wrong_sort_is_refused_at_declaration():
    with pytest.raises(UserError, match="`documents` takes documents, but 'a' produces files"):
        md.Holdout("h", documents=write("a"), part="train")
    with pytest.raises(UserError, match=r"pass Stored\('a'\)"):
        md.Holdout("h", documents="a", part="train")


def test_bad_step_functions_are_explained():
    with pytest.raises(UserError, match="first parameter"):
        md.step(lambda: None)
    with pytest.raises(UserError, match="every step has a `name`"):
        md.step(lambda ctx, name: None)
    with pytest.raises(UserError, match="named parameter"):
        md.step(lambda ctx, **options: None)


@dataclasses.dataclass
class Doubled:
    rate: float
    source: object
    derived: int = dataclasses.field(init=False, default=0)

    def __post_init__(self):
        self.rate *= 2


def test_config_reaches_the_build_as_it_was_declared(build):
    @md.step
    def look(ctx, settings, ordered):
        return {"seen": [settings.rate, settings.derived, settings.source.result, [*ordered], type(ordered).__name__]}

    settings = Doubled(1.0, write("a"))
    settings.derived = 7
    step = look("x", settings=settings, ordered=collections.OrderedDict(z=write("a"), b=1))
    assert build(step).result == {"seen": [2.0, 7, {"length": 5}, ["z", "b"], "OrderedDict"]}
