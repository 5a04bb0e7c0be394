import pickle
import tracemalloc
from decimal import Decimal

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_array_equal

import jaxgkm as gkm

RNG = np.random.default_rng(0)
GROUPS = RNG.integers(3, size=90)
X = np.round(RNG.normal(size=(90, 3)) * [3, 5, 9] + np.outer(GROUPS, [20, -30, 10])) + 100
COLUMNS, NAMES = ["length", "width", "mass"], np.array(["ash", "elm", "oak"])
PANDAS, POLARS = pd.DataFrame(X, columns=COLUMNS), pl.DataFrame(X, schema=COLUMNS)
MEANS = gkm.GeneralizedKMeans(3, alpha=0.05)


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


HELD = {
    "pandas": PANDAS,
    "integers": PANDAS.astype({"length": "int16", "mass": "uint8"}),
    "nullable": PANDAS.astype({"length": "Int64", "width": "Float64", "mass": "UInt8"}),
    "objects": PANDAS.astype(object).assign(mass=list(map(Decimal, X[:, 2]))),
    "odd index": PANDAS.set_axis(np.arange(90)[::-1] // 2),
    "two levels of names": PANDAS.set_axis(pd.MultiIndex.from_product([["a"], COLUMNS]), axis=1),
    "polars": POLARS,
    "polars integers": POLARS.cast({"length": pl.Int32, "mass": pl.Decimal(8, 1)}),
    "list": X.tolist(),
    "read-only": read_only(X),
    "strided": np.asfortranarray(X.repeat(2, axis=0))[::2],
}


@pytest.mark.parametrize("form", HELD)
def test_any_form_gives_the_result_of_a_clean_array(form):
    fit, clean = gkm.fit(MEANS, HELD[form]), gkm.fit(MEANS, X)
    for ours, theirs in zip(jax.tree.leaves(fit), jax.tree.leaves(clean), strict=True):
        assert_array_equal(ours, theirs, strict=True)
    assert_array_equal(fit.predict(HELD[form]), clean.predict(X))


@pytest.mark.parametrize("frame", [PANDAS.astype(np.float32), POLARS.cast(pl.Float32)])
def test_a_float32_series_stays_float32(frame):
    fit, clean = (
        gkm.fit(gkm.GeneralizedKMeans(2), x) for x in (frame["mass"], np.float32(X[:, 2]))
    )
    assert_array_equal(fit.objective, clean.objective, strict=True)
    assert fit.columns == ("mass",)
    assert_array_equal(fit.predict(frame), clean.labels)


def test_new_names_compile_nothing(compilations):
    gkm.fit(MEANS, X).predict(X)
    compilations.clear()
    renamed = PANDAS.add_suffix(" (cm)")
    gkm.fit(MEANS, renamed).predict(renamed)
    assert not compilations


@pytest.mark.parametrize("method", [MEANS, gkm.MCD()])
def test_points_are_matched_by_name(method):
    fit = pickle.loads(pickle.dumps(gkm.fit(method, PANDAS)))
    shuffled = PANDAS[["mass", "length", "width"]].assign(note="text")
    for new in shuffled, POLARS.select(COLUMNS[::-1]), pd.DataFrame(X):
        for verb in fit.predict, fit.distances, fit.is_trimmed:
            assert_array_equal(verb(new), verb(X))
    assert_array_equal(fit.distances(shuffled.iloc[7]), fit.distances(X[7]))
    assert_array_equal(
        gkm.selection.discriminant_factors(fit, shuffled).factors,
        gkm.selection.discriminant_factors(fit, X).factors,
    )
    with pytest.raises(ValueError, match=r"lacks the columns \['width'\]"):
        fit.predict(PANDAS.rename(columns={"width": "breadth"}))


def test_centres_batches_and_mixtures_are_matched_by_name():
    backwards = PANDAS[COLUMNS[::-1]]
    assert gkm.objective(MEANS, backwards[:3], PANDAS) == gkm.objective(MEANS, X[:3], X)
    fits = gkm.fit_batch(MEANS, [PANDAS, backwards])
    assert_array_equal(*fits.centers)
    assert fits.columns == tuple(COLUMNS)
    assert_array_equal(gkm.Mixture([gkm.Sample(PANDAS), gkm.Sample(backwards)]).components[1].x, X)
    assert_array_equal(
        gkm.contaminate(gkm.Sample(PANDAS), backwards.iloc[0], 0.1).outliers.x, X[:1]
    )


TEXT = NAMES[GROUPS]
LABELS = {
    "array": TEXT,
    "list": TEXT.tolist(),
    "pandas": pd.Series(TEXT),
    "objects": pd.Series(TEXT, dtype=object),
    "categorical": pd.Categorical(TEXT, ["ash", "birch", "elm", "oak"]),
    "polars": pl.Series(TEXT),
    "polars categorical": pl.Series(TEXT, dtype=pl.Categorical),
}


@pytest.mark.parametrize("form", LABELS)
def test_groups_may_be_text(form):
    sample = gkm.Sample(PANDAS, groups=LABELS[form])
    assert_array_equal(sample.groups, GROUPS)
    assert sample.group_names == ("ash", "elm", "oak")


@pytest.mark.parametrize(
    "labels",
    [
        pd.Series(pd.Categorical(TEXT, NAMES[::-1])),
        pl.Series(TEXT, dtype=pl.Enum(NAMES[::-1])),
        pd.Categorical(10 * GROUPS, [20, 10, 0]),
    ],
)
def test_categories_keep_their_declared_order(labels):
    assert_array_equal(gkm.Sample(X, groups=labels).groups, 2 - GROUPS)


def test_a_test_sample_is_matched_by_its_columns_and_groups():
    trees = PANDAS.assign(kind=TEXT, count=1 + GROUPS)
    fit = gkm.fit(gkm.FisherLDA(), gkm.Sample(trees, "count", "kind"))
    clean = gkm.fit(gkm.FisherLDA(), gkm.Sample(X, 1 + GROUPS, GROUPS))
    assert_array_equal(fit.coefficients, clean.coefficients)
    assert all(word in str(fit) for word in [*COLUMNS, *NAMES])

    rows = GROUPS > 0
    test = gkm.Sample(trees.loc[rows, trees.columns[::-1]], groups="kind")
    assert gkm.error_rate(fit, test) == pytest.approx(np.mean((clean.labels != GROUPS)[rows]))
    assert gkm.contaminate(test, [1, 1, 1, 1], 0.1, group="oak").group == 1
    with pytest.raises(ValueError, match=r"has the groups \['yew'\]"):
        gkm.error_rate(fit, gkm.Sample(X, groups=["yew"] * 90))


def test_names_reach_inference():
    sample = gkm.Sample(PANDAS, groups=TEXT)
    errors = gkm.standard_errors(gkm.FisherLDA(), sample)
    assert_array_equal(errors, gkm.standard_errors(gkm.FisherLDA(), gkm.Sample(X, groups=GROUPS)))
    lines = str(gkm.bootstrap(gkm.FisherLDA(), sample, 20)).splitlines()
    assert lines[-1].split()[:2] == ["oak", "mass"]


def with_gap(dtype):
    return PANDAS.astype({"width": dtype}).mask(np.outer(np.arange(90) == 4, [0, 1, 0]) > 0)


REFUSED = [
    (r"data\['kind'\] must hold numbers, but holds text", PANDAS.assign(kind=TEXT)),
    (r"data\['kind'\] must hold numbers", PANDAS.assign(kind=pd.Categorical(GROUPS))),
    (r"data\['kind'\] must hold numbers", POLARS.with_columns(kind=pl.Series(TEXT))),
    (r"data\['day'\] .* dates", PANDAS.assign(day=pd.Timestamp("2020-01-01"))),
    (r"data\['day'\] .* dates", POLARS.with_columns(day=pl.date(2020, 1, 1))),
    (r"data\['odd'\] must hold", PANDAS.assign(odd=[1] * 89 + ["n/a"])),
    *((r"data\['width'\] is missing .* row 4,", with_gap(t)) for t in (float, "Int64", object)),
    (r"data\['n'\] is missing .* row 89,", POLARS.with_columns(n=pl.Series([1] * 89 + [None]))),
    (r"data\['mass'\] is infinite", PANDAS.assign(mass=np.inf)),
    ("'length'", PANDAS[["length", "length"]]),
    ("collect it first", POLARS.lazy()),
    ("data is empty", PANDAS[:0]),
]


@pytest.mark.parametrize(("message", "frame"), REFUSED)
def test_the_error_names_the_column(message, frame):
    with pytest.raises(ValueError, match=message):
        gkm.fit(MEANS, frame)


@pytest.mark.parametrize("kind", [list, pd.Series, pd.Categorical, pl.Series])
def test_a_missing_group_is_named(kind):
    with pytest.raises(ValueError, match=r"groups\[1\] is missing"):
        gkm.Sample([1, 2, 3], groups=kind(["a", None, "b"]))


def test_rows_in_another_order_are_ambiguous():
    with pytest.raises(ValueError, match="same index in different orders"):
        gkm.Sample(PANDAS[::-1], groups=pd.Series(TEXT))


def test_a_frame_is_copied_once():
    frame = pd.DataFrame(np.ones((50_000, 20))).astype({0: int, 1: "Float64"})
    tracemalloc.start()
    sample = gkm.Sample(frame)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.25 * sample.x.nbytes
