import itertools
import math
from xml.etree import ElementTree

from hypothesis import given
from hypothesis import strategies as st

from marin_dagster.reports.charts import HEIGHT, WIDTH, downsample, line_chart, ticks

SVG = "{http://www.w3.org/2000/svg}"
NUMBERS = st.floats(-1e38, 1e38) | st.sampled_from([math.nan, math.inf])


def lines_of(chart):
    lines = ElementTree.fromstring(chart).iter(f"{SVG}polyline")
    return [[tuple(map(float, point.split(","))) for point in line.get("points").split()] for line in lines]


def texts_of(chart):
    return [text.text for text in ElementTree.fromstring(chart).iter(f"{SVG}text")]


@given(st.dictionaries(st.text(), st.lists(st.tuples(NUMBERS, NUMBERS), max_size=5), max_size=3), st.text())
def test_any_data_gives_valid_svg_with_every_point_inside(series, label):
    for line in lines_of(line_chart(series, label, label)):
        assert all(0 <= x <= WIDTH and 0 <= y <= HEIGHT for x, y in line)


def test_points_land_on_their_ticks():
    chart = line_chart({"run": [(0, 8), (3e6, 5), (6e6, 2)]}, "tokens", "loss")
    assert lines_of(chart) == [[(68, 14), (382, 153), (696, 292)]]
    assert texts_of(chart) == [*"2345678", "0", *(f"{n}M" for n in range(1, 7)), "tokens", "loss", "run"]


def test_labels_stay_text_and_gaps_are_declared():
    chart = line_chart({"<script>&": [(0, 1), (1, math.nan), (2, 3)]}, "x", "y")
    assert "<script>& (1 not finite)" in texts_of(chart)


@given(st.lists(st.floats(-9, 9), min_size=1, max_size=90), st.integers(4, 30))
def test_downsampling_keeps_the_ends_and_the_extremes(values, limit):
    points = list(enumerate(values))
    kept = downsample(points, limit)
    assert len(kept) <= limit
    assert kept == sorted(set(kept) & set(points))
    assert (kept[0], kept[-1]) == (points[0], points[-1])
    assert {min(values), max(values)} <= {y for _, y in kept}


def test_a_long_run_makes_a_small_chart():
    assert len(line_chart({"run": [(step, math.sin(step)) for step in range(50_000)]}, "x", "y")) < 10_000


@given(st.lists(st.floats(-1e12, 1e12), min_size=1, max_size=4))
def test_ticks_rise_and_are_few(values):
    marks = ticks(values)
    assert 2 <= len(marks) <= 10
    assert all(low < high for low, high in itertools.pairwise(marks))
