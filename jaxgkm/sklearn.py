"""Estimators for scikit-learn. Each holds the library's own result as `fit_`."""

from collections.abc import Callable
from numbers import Integral
from typing import Any, Literal, Self

import jax
import numpy as np
from scipy.special import logsumexp

from jaxgkm import methods
from jaxgkm._numerics import checks, frames
from jaxgkm._numerics.extras import extra
from jaxgkm.distributions import Sample
from jaxgkm.distributions.labels import as_groups
from jaxgkm.methods.canonical import canonical_axes
from jaxgkm.methods.options import trimmed_share
from jaxgkm.penalties import Penalty, Squared

with extra("sklearn"):
    from sklearn.base import (
        BaseEstimator,
        ClassifierMixin,
        ClassNamePrefixFeaturesOutMixin,
        ClusterMixin,
        TransformerMixin,
    )
    from sklearn.utils import Tags, check_array, check_random_state, column_or_1d
    from sklearn.utils.multiclass import check_classification_targets
    from sklearn.utils.validation import check_is_fitted, validate_data

__all__ = ["FisherLDA", "GeneralizedKMeans", "TClust"]


class _Estimator(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    fit_: Any
    random_state: Any

    def _read(self, X: Any, reset: bool, least: int = 1) -> np.ndarray:
        """A frame goes through our reader, whose errors name the column."""
        if not frames.is_table(frames.as_frame(X)):
            options = {"dtype": [np.float64, np.float32], "ensure_min_samples": least}
            return validate_data(self, X, reset=reset, ensure_all_finite=False, **options)
        X = X if reset else frames.by_name("X", X, self.fit_.columns)
        validate_data(self, X, reset=reset, skip_check_array=True)
        return checks.as_real("X", X)

    def _points(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        return self._read(X, reset=False)

    def _fit(self, method: methods.Method, X: Any, sample: Sample, init: Any = None) -> None:
        seed = self.random_state
        if not isinstance(seed, Integral | None):
            seed = check_random_state(seed).randint(2**31)
        key = None if seed is None else jax.random.key(seed)
        self.fit_ = methods.fit(method, sample._with(columns=frames.column_names(X)), key, init)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


def _weights(sample_weight: Any, n: int) -> np.ndarray | None:
    """By position, as scikit-learn takes them."""
    if sample_weight is None:
        return None
    weights = np.full(n, sample_weight) if np.isscalar(sample_weight) else sample_weight
    weights = check_array(weights, ensure_2d=False, dtype=np.float64, input_name="sample_weight")
    if not weights.any():
        raise ValueError("sample_weight is zero for every row")
    return checks.as_weights(weights, n, "rows")


class _Clusterer(ClusterMixin, _Estimator):
    n_clusters: int
    init: Any
    _fewest_rows = 1

    def _method(self) -> Any:
        raise NotImplementedError

    def _options(self) -> dict[str, Any]:
        options = self.get_params(deep=False)
        del options["init"], options["random_state"]
        options["k"] = checks.as_count("n_clusters", options.pop("n_clusters"), 1)
        starts = options.pop("n_init")
        options["n_starts"] = None if starts is None else checks.as_count("n_init", starts, 1)
        return options

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Weights are frequencies, and y is ignored."""
        method, x = self._method(), self._read(X, reset=True, least=self._fewest_rows)
        if len(x) < method.k:
            raise ValueError(f"n_samples={len(x)} must be at least n_clusters={method.k}")
        weights = _weights(sample_weight, len(x))
        self._fit(method, X, Sample(x, weights), self.init)
        self.cluster_centers_, self.labels_ = self.fit_.centers, self.fit_.labels
        self.n_iter_, self._n_features_out = max(int(self.fit_.n_iter), 1), method.k
        # A count of trimmed rows becomes a share, for samples of other sizes.
        self._alpha = method.alpha + trimmed_share(0.0, method.n_trimmed, len(x), weights)
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Each row's cluster, even if it would be trimmed."""
        x = self._points(X)
        return self.fit_.predict(x)

    def is_trimmed(self, X: Any) -> np.ndarray:
        """Whether each row is beyond the trimming edge."""
        x = self._points(X)
        return self.fit_.is_trimmed(x)

    def transform(self, X: Any) -> np.ndarray:
        """The distance from each row to each centre; for `TClust`, the Mahalanobis distance."""
        x = self._points(X)
        return self.fit_.distances(x)

    def _kept(self, losses: Any, sample_weight: Any) -> tuple[float, float]:
        """The sum of the losses and of the weights, after trimming these rows in their turn."""
        weights = _weights(sample_weight, len(losses))
        share = trimmed_share(self._alpha + 1e-15, None, len(losses), weights)
        order = np.argsort(losses)
        weights = np.ones(len(losses)) if weights is None else weights[order]
        before = weights.cumsum() - weights
        kept = np.clip((1 - share) * weights.sum() - before, 0, weights)
        # Rounding must not let in a trace of a remote row.
        counted = kept > 1e-14 * weights.sum()
        return float(kept[counted] @ losses[order[counted]]), float(kept.sum())


class GeneralizedKMeans(_Clusterer):
    """k-means with any penalty, and trimming. The other arguments are those of
    `jaxgkm.GeneralizedKMeans`.

    Args:
        penalty: From `jaxgkm.penalties`, or a JAX function of r; by default r².
        init: Centres, for one run from them instead of the search.
        n_init: The search's `n_starts`.
        random_state: An integer is the seed of the search's key. None means a fixed key.

    Attributes:
        cluster_centers_: Sorted by first coordinate, unless `init` gave an order.
        labels_: Each row's cluster, or −1 if it is trimmed.
        inertia_: The sum of the penalty over the rows that are kept.

    >>> GeneralizedKMeans(n_trimmed=1).fit_predict([[1], [2], [8], [9], [99]])
    array([ 0,  0,  1,  1, -1], dtype=int32)
    """

    def __init__(
        self,
        n_clusters: int = 2,
        *,
        penalty: Penalty | Callable | None = None,
        alpha: float = 0.0,
        n_trimmed: int | None = None,
        init: Any = None,
        n_init: int | None = None,
        max_iter: int | None = None,
        tol: float | None = None,
        random_state: Any = None,
    ) -> None:
        self.n_clusters = n_clusters
        self.penalty = penalty
        self.alpha = alpha
        self.n_trimmed = n_trimmed
        self.init = init
        self.n_init = n_init
        self.max_iter = max_iter
        self.tol = tol
        self.random_state = random_state

    def _method(self) -> methods.GeneralizedKMeans:
        penalty = Squared() if self.penalty is None else self.penalty
        options: Any = self._options() | {"penalty": penalty}
        return methods.GeneralizedKMeans(**options)

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Weights are frequencies, and y is ignored."""
        n = len(super().fit(X, y, sample_weight).labels_)
        weights = _weights(sample_weight, n)
        kept = np.sum(self.labels_ >= 0) if weights is None else (1 - self._alpha) * weights.sum()
        self.inertia_ = float(self.fit_.objective) * float(kept)
        return self

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Minus the sum of the penalty, without the worst share α of these rows."""
        x = self._points(X).astype(float, copy=False)
        losses = self._method().penalty(self.fit_.distances(x).min(axis=1))
        return -self._kept(losses, sample_weight)[0]


class TClust(_Clusterer):
    """Trimmed clustering by normal densities. The other arguments are those of `jaxgkm.TClust`.

    Args:
        alpha: The share to trim; 0.05 unless `n_trimmed` is given.
        init: Centres, for one run from them instead of the search.
        n_init: The search's `n_starts`.
        random_state: An integer is the seed of the search's key. None means a fixed key.

    Attributes:
        cluster_centers_: Sorted by first coordinate, unless `init` gave an order.
        labels_: Each row's cluster, or −1 if it is trimmed.
        weights_: The clusters' shares.
        covariances_: Of shape (k, p, p).
    """

    _fewest_rows = 2

    def __init__(
        self,
        n_clusters: int = 2,
        *,
        alpha: float | None = None,
        restr_factor: float = 12,
        restriction: Literal["eigen", "determinant"] = "eigen",
        shape_factor: float | None = None,
        likelihood: Literal["classification", "mixture"] = "classification",
        equal_weights: bool = False,
        n_trimmed: int | None = None,
        init: Any = None,
        n_init: int | None = None,
        max_iter: int | None = None,
        tol: float | None = None,
        random_state: Any = None,
    ) -> None:
        self.n_clusters = n_clusters
        self.alpha = alpha
        self.restr_factor = restr_factor
        self.restriction = restriction
        self.shape_factor = shape_factor
        self.likelihood = likelihood
        self.equal_weights = equal_weights
        self.n_trimmed = n_trimmed
        self.init = init
        self.n_init = n_init
        self.max_iter = max_iter
        self.tol = tol
        self.random_state = random_state

    def _method(self) -> methods.TClust:
        return methods.TClust(**self._options())

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Weights are frequencies, and y is ignored."""
        super().fit(X, y, sample_weight)
        self.weights_, self.covariances_ = self.fit_.weights, self.fit_.covariances
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """Each row's posteriors."""
        x = self._points(X)
        return self.fit_.predict_proba(x)

    def score_samples(self, X: Any) -> np.ndarray:
        """Each row's log-likelihood, by which rows are trimmed."""
        x = self._points(X)
        logs = self.fit_.log_densities(x)
        return logsumexp(logs, axis=1) if self.fit_.mixture else logs.max(axis=1)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """The mean log-likelihood, without the least likely share α of these rows."""
        loss, kept = self._kept(-self.score_samples(X), sample_weight)
        return -loss / kept


class FisherLDA(ClassifierMixin, _Estimator):
    """Fisher's linear discriminant rule; the robust one with `estimator=jaxgkm.MCD()`.

    Args:
        priors: In the order of `classes_`; by default their shares of the rows.
        random_state: For the MCD. An integer is the seed of its key, and None means a fixed key.

    Attributes:
        classes_: Sorted.
        means_: Each class's centre.
        priors_: Given or estimated.
        covariance_: The pooled one.
        coef_: With `intercept_`, the log of the odds against the first class. For two classes,
            only the second has a row.
    """

    def __init__(
        self, priors: Any = None, estimator: methods.MCD | None = None, *, random_state: Any = None
    ) -> None:
        self.priors = priors
        self.estimator = estimator
        self.random_state = random_state

    def fit(self, X: Any, y: Any) -> Self:
        """y holds numbers, text or categories."""
        x = self._read(X, reset=True, least=2)
        if y is None:
            raise ValueError("FisherLDA requires y to be passed, but the target y is None")
        self.classes_, groups = _classes(column_or_1d(y, warn=True))
        if len(self.classes_) < 2:
            raise ValueError("FisherLDA needs two classes or more, but y has one class")
        sample = Sample(x, groups=groups)
        self._fit(methods.FisherLDA(self.priors, self.estimator), X, sample)
        fit, first = self.fit_, int(len(self.classes_) == 2)
        self.fit_ = fit._named(fit.columns, tuple(self.classes_.tolist()))
        self.means_, self.priors_, self.covariance_ = fit.centers, fit.weights, fit.covariances[0]
        self.coef_, self.intercept_ = fit.coefficients[first:], fit.intercepts[first:]
        self._n_features_out = min(len(self.classes_) - 1, x.shape[1])
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Each row's class."""
        x = self._points(X)
        return self.classes_[self.fit_.predict(x)]

    def predict_proba(self, X: Any) -> np.ndarray:
        """Each row's posteriors."""
        x = self._points(X)
        return self.fit_.predict_proba(x)

    def decision_function(self, X: Any) -> np.ndarray:
        """The log of the odds against the first class; for two classes, one number for each row."""
        odds = checks.finite("X", self._points(X)) @ self.coef_.T + self.intercept_
        return odds[:, 0] if len(self.classes_) == 2 else odds

    def transform(self, X: Any) -> np.ndarray:
        """Fisher's canonical variates, of which there are k − 1, or p if that is less."""
        x = checks.finite("X", self._points(X))
        mean, axes = canonical_axes(self.means_, self.priors_, self.covariance_)
        return ((x - mean) @ axes[:, : self._n_features_out]).astype(x.dtype)


def _classes(y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    groups, names = as_groups(y) if y.dtype.kind in "OSTU" else (None, None)
    if groups is not None and names is not None:
        return np.array(names, y.dtype), groups
    if y.dtype.kind == "i" and 0 <= y.min() <= y.max() < len(y):
        # Counting is several times quicker than `unique`.
        seen = np.bincount(y) > 0
        return np.flatnonzero(seen).astype(y.dtype), y if seen.all() else (seen.cumsum() - 1)[y]
    classes = np.unique(y)
    check_classification_targets(checks.finite("y", classes))
    return classes, np.searchsorted(classes, y)
