import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from models import MEANS, normals
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist

import jaxgkm as gkm
from jaxgkm import plot

RNG = np.random.default_rng(0)
X = RNG.normal(size=(90, 3)) + 7 * np.eye(3)[np.arange(90) % 3]
FRAME = pd.DataFrame(X, columns=["a", "b", "c"])


@pytest.fixture
def ax():
    figure, ax = plt.subplots()
    yield ax
    figure.draw_without_rendering()
    plt.close("all")


def drawn(ax, label):
    (artist,) = (a for a in [*ax.collections, *ax.lines] if a.get_label().startswith(label))
    return artist


def gaps(line):
    x = line.get_xdata()
    return [x[[i - 1, i + 1]].mean() for i in np.flatnonzero(np.isnan(x))]


def test_a_fit_in_the_plane_shows_its_rows_boundaries_and_edges(ax):
    frame = FRAME[["b", "a"]]
    fit = gkm.fit(gkm.GeneralizedKMeans(3, n_trimmed=5), frame, init=frame[:3])
    assert plot.fit(fit, FRAME, ax) is ax
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("b", "a")
    assert_allclose(drawn(ax, "trimmed").get_offsets(), frame[fit.labels < 0])
    assert_allclose(drawn(ax, "cluster 1").get_offsets(), frame[fit.labels == 1])
    nearest = np.sort(fit.distances(np.vstack(drawn(ax, "boundary").get_segments())))
    assert_allclose(nearest[:, 0], nearest[:, 1], atol=0.05)
    for center, edge in zip(fit.centers, ax.lines, strict=False):
        assert_allclose(np.linalg.norm(edge.get_xydata() - center, axis=1), fit.radius)


def test_a_projection_keeps_the_mahalanobis_distances_between_three_centres(ax):
    fit = gkm.fit(gkm.FisherLDA(), gkm.Sample(FRAME, groups=np.tile(["x", "y", "z"], 30)))
    places = drawn(plot.fit(fit, FRAME, ax), "centres").get_offsets()
    apart = np.linalg.norm(places[:, None] - places[None], axis=2)
    inverse = np.linalg.inv(fit.covariances[0])
    assert_allclose(apart, cdist(fit.centers, fit.centers, "mahalanobis", VI=inverse), atol=1e-9)
    assert len(drawn(ax, "y").get_offsets()) == 30
    with pytest.raises(ValueError, match="columns must be two of"):
        plot.fit(fit, FRAME, columns=["a", "d"])


def test_a_curve_is_broken_at_its_jumps_and_nowhere_else(ax):
    x = np.linspace(-3, 3, 400)
    for y in x**3, np.abs(x), np.tanh(8 * x), np.exp(3 * x), 0 * x:
        assert not gaps(plot.curve(x, y, ax).lines[-1])
    steps = x**2 + (x > 1) - 0.5 * (x > -2)
    assert_allclose(gaps(plot.curve(x[::-1], steps[::-1], ax).lines[-1]), [-2, 1], atol=0.01)
    assert len({(line.get_color(), line.get_linestyle()) for line in ax.lines}) == 6


def test_an_influence_curve_is_not_joined_across_the_cutoff(ax):
    F = normals(0.3)
    plot.influence(lambda G: gkm.fit(MEANS, G).centers, F, np.linspace(-4, 4, 9), ax=ax)
    cutoff = gkm.fit(MEANS, F).centers.mean()
    for line in ax.lines[1:]:
        assert gaps(line) == [np.floor(cutoff) + 0.5]


def test_a_surface_has_x_across_and_y_up(ax):
    F, x, y = gkm.Normal([0.0, 0.0]), np.linspace(-1, 1, 5), np.linspace(0, 3, 4)
    plot.influence_surface(lambda G: G.expect(lambda z: z[0] + 2 * z[1]), F, x, y, ax=ax)
    assert_allclose(ax.collections[0].get_array(), x + 2 * y[:, None], atol=1e-9)


def test_error_rates_jump_at_the_breakdown(ax):
    eps = np.linspace(0, 0.004, 21)
    line = drawn(plot.error_rates(MEANS, normals(), 40.0, eps, ax=ax, label="means"), "means")
    assert_allclose(line.get_ydata()[[0, -1]], [gkm.bayes_error(normals()), 0.5], 1e-6)
    assert_array_equal(gaps(plot.breakdown(MEANS, normals(), 40.0, eps).lines[0]), gaps(line))
    assert len(gaps(line)) == 1
    with pytest.raises(ValueError, match="one point x and a vector of eps"):
        plot.error_rates(MEANS, normals(), [1.0, 2.0], eps)
