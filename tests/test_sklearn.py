import pickle

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.cluster import KMeans
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import jaxgkm as gkm
from jaxgkm.sklearn import FisherLDA, GeneralizedKMeans, TClust

RNG = np.random.default_rng(0)
GROUPS = RNG.integers(3, size=120)
X = RNG.normal(size=(120, 3)) + 6 * np.eye(3)[GROUPS]
WEIGHTS = RNG.integers(1, 4, 120)
FRAME = pd.DataFrame(X, columns=["a", "b", "c"])
KINDS = np.array(["x", "y", "z"])[GROUPS]


@pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize("kind", [GeneralizedKMeans, TClust, FisherLDA])
def test_check_estimator(kind):
    # scikit-learn excuses its own KMeans from this one, as a search draws other starts.
    excused = {"check_sample_weight_equivalence_on_dense_data": "random starts"}
    excused = None if kind is FisherLDA else excused
    results = check_estimator(kind(), expected_failed_checks=excused, on_fail=None)
    assert not [(r["check_name"], r["exception"]) for r in results if r["status"] == "failed"]
    assert sum(r["status"] == "passed" for r in results) > 45


@pytest.mark.parametrize("weights", [None, WEIGHTS])
def test_k_means_is_scikit_learns(weights):
    ours = GeneralizedKMeans(3, init=X[:3]).fit(X, sample_weight=weights)
    theirs = KMeans(3, init=X[:3], tol=0).fit(X, sample_weight=weights)
    assert_array_equal(ours.labels_, theirs.labels_)
    assert_allclose(ours.inertia_, theirs.inertia_)
    assert_allclose(ours.transform(X + 1), theirs.transform(X + 1))
    assert_allclose(ours.score(X + 1, None, weights), theirs.score(X + 1, None, weights))


@pytest.mark.parametrize("trimming", [{"alpha": 0.07}, {"n_trimmed": 7}])
@pytest.mark.parametrize("weights", [None, WEIGHTS])
def test_the_score_of_the_training_rows_is_the_objective(trimming, weights):
    x = np.vstack([X[1:], [1e30, 0, 0]])
    means = GeneralizedKMeans(3, init=6 * np.eye(3), **trimming).fit(x, sample_weight=weights)
    assert_allclose(means.score(x, sample_weight=weights), -means.inertia_)
    normals = TClust(3, init=6 * np.eye(3), **trimming).fit(x, sample_weight=weights)
    assert_allclose(normals.score(x, sample_weight=weights), normals.fit_.objective)
    assert normals.labels_[-1] == -1
    assert normals.is_trimmed(x)[-1]


def test_a_pipeline_is_searched_cloned_and_pickled():
    pipeline = make_pipeline(StandardScaler(), TClust(3, random_state=4))
    search = GridSearchCV(pipeline, {"tclust__restr_factor": [1, 12]}, cv=2).fit(FRAME[:60])
    best = pickle.loads(pickle.dumps(search.best_estimator_))
    method = gkm.TClust(3, restr_factor=search.best_params_["tclust__restr_factor"])
    fit = gkm.fit(method, StandardScaler().fit_transform(X[:60]), jax.random.key(4))
    assert_allclose(best[-1].cluster_centers_, fit.centers)
    assert_array_equal(clone(best).fit_predict(FRAME[:60]), fit.labels)
    assert gkm.selection.adjusted_rand_index(best.predict(FRAME), GROUPS) > 0.95


def test_parameters_that_are_modules_survive_clone():
    robust = clone(FisherLDA([0.2, 0.3, 0.5], gkm.MCD(keep=0.75)))
    assert robust.estimator.keep == 0.75
    assert "Huber" in repr(clone(GeneralizedKMeans(penalty=gkm.penalties.Huber(2.0))))


@pytest.mark.parametrize(
    "y", [KINDS, pd.Series(KINDS, dtype="category"), pl.Series(KINDS), 5 * GROUPS]
)
def test_fisher_is_scikit_learns(y):
    ours, theirs = FisherLDA().fit(FRAME, y), LinearDiscriminantAnalysis().fit(X, y)
    new = pl.from_pandas(FRAME)["c", "a", "b"].with_columns(note=pl.lit("text"))
    assert_array_equal(ours.classes_, theirs.classes_)
    assert_array_equal(ours.predict(new), theirs.predict(X))
    variates = ours.transform(new)
    assert_allclose(abs(np.corrcoef(variates.T, theirs.transform(X).T).diagonal(2)), 1)
    residuals = variates - ours.transform(pd.DataFrame(ours.means_, columns=FRAME.columns))[GROUPS]
    assert_allclose(residuals.T @ residuals / (120 - 3), np.eye(2), atol=1e-12)


@pytest.mark.parametrize("kind", [GeneralizedKMeans, TClust, FisherLDA])
def test_errors_name_the_column(kind):
    with pytest.raises(ValueError, match=r"X\['kind'\] must hold numbers"):
        kind().fit(FRAME.assign(kind=KINDS), GROUPS)
    with pytest.raises(ValueError, match=r"X\['b'\] is missing"):
        kind().fit(FRAME.assign(b=FRAME["b"].shift()), GROUPS)
