"""Error rates of a rule under a distribution whose mass belongs to groups."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
lazy from optax.assignment import hungarian_algorithm

from jaxgkm._numerics import checks, frames
from jaxgkm._numerics.derivatives import up_to_order, with_value
from jaxgkm._numerics.precision import (
    compiled,
    compiled_quadrature,
    concrete,
    detached,
    is_traced,
    precise,
    prepared,
)
from jaxgkm._numerics.quasi_random import current_scramble, with_error
from jaxgkm._numerics.sorting import ascending, ranks
from jaxgkm._numerics.status import failed, nan_where
from jaxgkm.distributions import Contaminated, Distribution, Sample
from jaxgkm.distributions.base import require_distribution
from jaxgkm.distributions.chords import masses_of_lowest
from jaxgkm.distributions.cloud import cloud
from jaxgkm.distributions.contamination import as_group
from jaxgkm.distributions.elliptical import Elliptical, dot
from jaxgkm.distributions.labels import NO_GROUP
from jaxgkm.distributions.measure import Measure
from jaxgkm.distributions.partition import Partition
from jaxgkm.distributions.polyhedra import probabilities
from jaxgkm.distributions.regions import Groups, misclassified_density
from jaxgkm.distributions.slices import ONCE_UP_TO
from jaxgkm.distributions.tuning import full_accuracy
from jaxgkm.methods import Fit
from jaxgkm.rules import Bayes, Cutoffs, Discriminant, NearestCenter, Quadratic, Rule, bayes_rule
from jaxgkm.rules.scoring import Scoring

Match = Literal["order", "best"]


@precise
def error_rate(
    rule: Fit | Rule | Any,
    F: Distribution,
    match: Match | None = None,
    *,
    return_error: bool = False,
) -> Array:
    """The probability under F that a point is given to the wrong group, the paper's (4) and (5).

    It is the training error if F trained the rule, and the test error otherwise. It is
    differentiable in the rule and in F. A trimmed point counts with the cluster it would join.

    Args:
        rule: A `Fit`, a rule from `jaxgkm.rules`, or an array of centres. A batch of fits gives
            one rate for each.
        F: A distribution with groups: a `Mixture`, or a `Sample` with `groups`.
        match: How clusters are paired with groups. "order", the default on the line, pairs the
            clusters from left to right with the groups by their medians before contamination, so
            an error can exceed 1/2; in space it looks at the first coordinate. "best", the default
            in space, takes the pairing with the least error. A rule that names groups needs none.
        return_error: Also return a bound on the error of quasi-Monte Carlo, as `influence` does.

    >>> from jaxgkm import Mixture, Normal
    >>> error_rate([-1.0, 1.0], Mixture([Normal(-1, 1), Normal(1, 1)])).round(4)
    np.float64(0.1587)
    """
    require_distribution("F", F)
    match = as_match(match, F.dimension)
    if isinstance(rule, Fit) and rule.is_batch:
        return jax.vmap(lambda fit: error_rate(fit, F, match, return_error=return_error))(rule)
    if isinstance(rule, Fit):
        F = F._in_terms_of("F", rule.columns, rule.group_names)
        rule = rule.rule
    elif not isinstance(rule, Rule):
        rule = NearestCenter(frames.by_name("rule", rule, F.columns))
    require_groups("F", F)
    if isinstance(rule, Cutoffs) and rule.labels is not None and not isinstance(F, Sample):
        known = concrete(rule.labels)
        for label in [] if known is None else known:
            as_group(F, int(label))
    checks.require_same_dimension(rule=rule.dimension, F=F.dimension)

    def compute() -> Array:
        if isinstance(rule, Bayes) and F.dimension > 1:
            return _checked(_bayes_rule_error(rule, F, F._scramble(), order=0), rule)
        error = error_of_cells(rule, F, match, current_scramble)
        return error if F.dimension == 1 else _checked(error, rule)

    return with_error(compute, return_error)


def as_match(match: Match | None, p: int) -> Match:
    if match not in (None, "order", "best"):
        raise ValueError(f'match must be "order" or "best", but is {match!r}')
    return match or ("order" if p == 1 else "best")


def error_of_cells(
    rule: Rule,
    F: Distribution,
    match: Match,
    scramble: Callable[[], Any],
    accuracy: float | None = None,
) -> Array:
    """For any rule but `Bayes`. `scramble` is called if quasi-Monte Carlo is needed."""
    if F.dimension == 1:
        return _error_on_line(rule, F, match=match)
    moving = _is_curved(rule) and F.dimension > 2 and is_traced((rule, prepared(F)))
    index = scramble() if needs_scramble(rule, F, rough=accuracy is not None) else None
    return _error_in_space(rule, F, index, match=match, accuracy=accuracy, moving=moving)


def needs_scramble(rule: Rule, F: Distribution, rough: bool = False) -> bool:
    if _is_curved(rule):
        return (F.dimension > 2 or (rough and F.dimension > 1)) and not F.is_discrete
    return isinstance(rule, NearestCenter) and len(rule.centers) > 3 and F.dimension > 3


def _is_curved(rule: Rule) -> TypeGuard[Scoring]:
    """Whether its regions may be curved, or hold no point that is known."""
    return isinstance(rule, Quadratic) or (isinstance(rule, Discriminant) and rule.k != 2)


@precise
def bayes_error(F: Distribution, *, return_error: bool = False) -> Float[Array, ""]:
    """The least error rate that any rule has under F: 1 − ∫ max_g π_g f_g.

    `return_error` is as for `error_rate`.
    """
    rule = bayes_rule(F)
    if not isinstance(rule, Bayes):
        return error_rate(rule, F, return_error=return_error)
    require_groups("F", F)
    # The rule is optimal, so to first order its own motion changes nothing.
    still = detached(prepared(rule))
    return with_error(
        lambda: _checked(_bayes_rule_error(still, F, F._scramble(), order=1), rule), return_error
    )


def _is_blank(rule: Rule) -> bool:
    if isinstance(rule, Scoring):
        return bool(np.isnan(detached(jax.tree.leaves(rule)[0])).any())
    return isinstance(rule, NearestCenter)


def _checked(error: Array, rule: Rule) -> Array:
    known = concrete(error)
    # A failed fit has a NaN rule, and so a NaN error.
    if known is not None and np.isnan(known) and not _is_blank(rule):
        raise ValueError("cannot integrate over this rule's regions to five digits")
    return error


def require_groups(name: str, F: Distribution) -> None:
    """Raise if any mass is in no group, where no error is defined."""
    if isinstance(F, Contaminated):
        if F.group == NO_GROUP:
            raise ValueError(
                f"the contamination of {name} belongs to no group, so it has no error rate;"
                " pass `group=`, or score the rule on the clean distribution"
            )
        require_groups(name, F.clean)
    elif isinstance(F, Sample):
        groups = np.array(NO_GROUP) if F.groups is None else concrete(F.groups)
        if groups is not None and (groups == NO_GROUP).any():
            raise ValueError(f"{name} has rows in no group, so it has no error rate; give `groups`")


def require_orderable(F: Distribution, clusters: int) -> None:
    count = _count_groups(F, clusters)
    if count != clusters:
        raise ValueError(
            f"{clusters} clusters cannot be matched in order with {count} groups (counted from"
            ' 0); use as many groups, or match="best"'
        )


def groups_in_order(F: Distribution, count: int) -> Int[Array, " count"]:
    """The groups from left to right, by their medians."""
    require_orderable(F, count)
    clean = F._uncontaminated
    medians = jnp.stack([_first_coordinate(clean._measure(g)).median for g in range(count)])
    # A group with no rows has no median; the groups then keep their own order.
    return jnp.where(jnp.isnan(medians).any(), jnp.arange(count), jnp.argsort(medians))


def _first_coordinate(measure: Measure) -> Measure:
    """Its law; in space, only well enough to place the median."""
    if measure.dimension == 1:
        return measure
    x, weights = cloud(jax.lax.stop_gradient(measure))
    return Measure((), x[:, 0], weights)


def _count_groups(F: Distribution, clusters: int) -> int:
    # A sample may by chance hold no row of its last groups.
    return max(F.n_groups, clusters) if isinstance(F._uncontaminated, Sample) else F.n_groups


def best_groups(masses: Float[Array, "groups k"]) -> Int[Array, " k"]:
    """The group of each cluster that leaves the least error, or −1 for a spare cluster."""
    groups, clusters = hungarian_algorithm(-jnp.nan_to_num(jax.lax.stop_gradient(masses)))
    return jnp.full(masses.shape[1], NO_GROUP, groups.dtype).at[clusters].set(groups)


def misclassified(masses: Float[Array, "groups c"], labels: Int[Array, " c"]) -> Float[Array, ""]:
    """The mass of each group in the intervals that are labelled with another."""
    return jnp.where(labels[None] != jnp.arange(len(masses))[:, None], masses, 0.0).sum()


@compiled
def _error_on_line(rule: Rule, F: Distribution, *, match: Match) -> Array:
    cutoffs, labels = rule._intervals()
    k = rule.k if isinstance(rule, Quadratic) else len(labels)
    count = F.n_groups if rule.names_groups else _count_groups(F, k)
    masses = jnp.stack([F._measure(group).between(cutoffs) for group in range(count)])
    if isinstance(rule, Quadratic):
        # A cluster may have several intervals.
        masses = dot(masses, jax.nn.one_hot(labels, k))[:, ascending(rule.centers[:, 0])]
    if not rule.names_groups:
        intervals = not isinstance(rule, Quadratic)
        labels = _in_order(F, masses, intervals) if match == "order" else best_groups(masses)
    return _guarded(misclassified(masses, labels), F, count, cutoffs, masses)


def _in_order(
    F: Distribution, masses: Float[Array, "groups k"], intervals: bool
) -> Int[Array, " k"]:
    """Rows need no sort if most of each group is in a cluster of its own, as its median then is."""
    by_medians = partial(groups_in_order, F, masses.shape[1])
    if not (isinstance(F, Sample) and intervals):
        return by_medians()
    require_orderable(F, masses.shape[1])
    most = masses > 0.501 * masses.sum(axis=1, keepdims=True)
    return jax.lax.cond(most.any(axis=0).all(), lambda: most.argmax(axis=0), by_medians)


def _guarded(error: Array, F: Distribution, count: int, *parts: Array) -> Array:
    invalid = jnp.stack([jnp.isnan(part).any() for part in parts]).any()
    if isinstance(F, Sample) and F.groups is not None:
        # Traced groups could not be checked beforehand.
        invalid |= ((F.groups < 0) | (F.groups >= count)).any()
    return nan_where(invalid, error)


def _atom_masses(rule: Rule, F: Distribution, count: int, k: int) -> Float[Array, "groups k"]:
    def by_label(measure: Measure) -> Array:
        if not measure.atoms.size:
            return jnp.zeros(k)
        return dot(measure.masses, jax.nn.one_hot(rule._labels(measure.atoms), k))

    return jnp.stack([by_label(F._measure(group)) for group in range(count)])


@compiled_quadrature
def _error_in_space(
    rule: Rule,
    F: Distribution,
    scramble: Array | None,
    *,
    match: Match,
    accuracy: float | None,
    moving: bool,
) -> Array:
    if _is_curved(rule):
        k, centers = rule.k, jax.tree.leaves(rule)[0]
        of_laws = partial(_curved_masses, rule, scramble=scramble, accuracy=accuracy, moving=moving)
    else:
        cells = rule._cells(F._unperturbed._measure())
        k, centers = len(cells.centers), cells.centers
        of_law = partial(probabilities, cells=cells, scramble=scramble, accuracy=accuracy)
        of_laws = partial(Measure.each, function=of_law)
    count = F.n_groups if rule.names_groups else _count_groups(F, k)
    measure, weights = Groups.of([F._measure(group) for group in range(count)])
    smooth = dot(weights, of_laws(measure)) if measure.stacks else jnp.zeros((count, k))
    if rule.names_groups:
        labels = jnp.arange(k)
    elif match == "order":
        labels = groups_in_order(F, k)[ranks(centers[:, 0])]
    else:
        labels = best_groups(smooth + _atom_masses(rule, F._unperturbed, count, k))
    masses = smooth + _atom_masses(rule, F, count, k)
    return _guarded(misclassified(masses, labels), F, count, centers, masses)


def _curved_masses(
    rule: Scoring, measure: Measure, scramble: Array | None, accuracy: float | None, moving: bool
) -> Float[Array, "components k"]:
    """Beyond the plane, lines are far quicker than slices, but have no derivative."""
    p, rough = rule.dimension, accuracy is not None

    def by_slices() -> Array:
        cells = Partition(rule._quadrics, jnp.zeros((rule.k, p)), jnp.ones(p))
        plan = cells.plan(measure, 0, scramble, full_accuracy())
        status = cells.status(measure, 0, plan, full_accuracy())
        return nan_where(failed(status), cells.moments(measure, 0, plan)[..., 0])

    if p == 2 and not rough:
        return by_slices()
    sliced = moving and not rough and p <= ONCE_UP_TO
    message = f"beyond p = {ONCE_UP_TO}, the error of a rule with curved cells has no derivative"
    freeze = jax.lax.stop_gradient if sliced else partial(up_to_order, 0, message=message)
    lines = 2**16 if not rough else 2**9 if p == 2 else 2**11

    def by_lines(law: Elliptical) -> Array:
        still, law = freeze((rule, law))
        return masses_of_lowest(law, still._along, lines, scramble)

    return with_value(by_slices(), measure.each(by_lines)) if sliced else measure.each(by_lines)


@compiled_quadrature
def _bayes_rule_error(rule: Bayes, F: Distribution, scramble: Array | None, *, order: int) -> Array:
    """With derivatives up to that order in the components, and of any order in their weights."""
    count, k = F.n_groups, rule.F.n_groups
    masses = _atom_masses(rule, F, count, k)
    error = misclassified(masses, jnp.arange(k))
    measure, weights = Groups.of([F._measure(group) for group in range(count)])
    if measure.stacks:
        message = "in space, a curved Bayes boundary gives only the first derivative of bayes_error"
        stacks = tuple((w, up_to_order(order, laws, message)) for w, laws in measure.stacks)
        model = Groups(Measure(stacks), weights)
        error += misclassified_density(up_to_order(0, rule._groups, message), model, scramble)
    return _guarded(error, F, count, masses)
