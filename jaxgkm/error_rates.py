"""Error rates of a rule under a distribution whose mass belongs to groups."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxgkm._numerics.precision import compiled, concrete, precise
from jaxgkm._numerics.status import nan_where
from jaxgkm.distributions import Contaminated, Distribution, Sample
from jaxgkm.distributions.base import NO_GROUP, require_distribution
from jaxgkm.distributions.contamination import as_group
from jaxgkm.methods import Fit
from jaxgkm.rules import Cutoffs, NearestCenter, Rule, bayes_rule

Match = Literal["order", "best"]


@precise
def error_rate(rule: Fit | Rule | Any, F: Distribution, match: Match | None = None) -> Array:
    """The probability under F that a point is given to the wrong group, the paper's (4) and (5).

    It is the training error if F trained the rule, and the test error otherwise. It is exact on
    distributions, and differentiable in the rule and in F.

    Args:
        rule: A `Fit`, a rule from `jaxgkm.rules`, or an array of centres. A batch of fits gives
            one rate for each.
        F: A distribution with groups: a `Mixture`, or a `Sample` with `groups`.
        match: How clusters are paired with groups. "order", the default, pairs the clusters from
            left to right with the groups by their medians before contamination, so an error
            can exceed 1/2. "best" takes the pairing with the least error. A rule that names
            groups itself needs none.

    >>> from jaxgkm import Mixture, Normal
    >>> error_rate([-1.0, 1.0], Mixture([Normal(-1, 1), Normal(1, 1)])).round(4)
    np.float64(0.1587)
    """
    require_distribution("F", F)
    if match not in (None, "order", "best"):
        raise ValueError(f'match must be "order" or "best", but is {match!r}')
    if isinstance(rule, Fit) and rule.is_batch:
        return jax.vmap(lambda fit: error_rate(fit, F, match))(rule)
    if isinstance(rule, Fit):
        rule = rule.rule
    elif not isinstance(rule, Rule):
        rule = NearestCenter(rule)
    require_groups("F", F)
    if isinstance(rule, Cutoffs) and rule.labels is not None and not isinstance(F, Sample):
        known = concrete(rule.labels)
        for label in [] if known is None else known:
            as_group(F, int(label))
    return _error_rate(rule, F, match=match or "order")


@precise
def bayes_error(F: Distribution) -> Float[Array, ""]:
    """The least error rate that any rule has under F: 1 − ∫ max_g π_g f_g."""
    return error_rate(bayes_rule(F), F)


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
            ' 0); use as many groups, or match="best" in error_rate'
        )


def groups_in_order(F: Distribution, count: int) -> Int[Array, " count"]:
    """The groups from left to right, by their medians."""
    require_orderable(F, count)
    clean = F._uncontaminated
    medians = jnp.stack([clean._measure(group).median for group in range(count)])
    # A group with no rows has no median; the groups then keep their own order.
    return jnp.where(jnp.isnan(medians).any(), jnp.arange(count), jnp.argsort(medians))


def _count_groups(F: Distribution, clusters: int) -> int:
    # A sample may by chance hold no row of its last groups.
    return max(F.n_groups, clusters) if isinstance(F._uncontaminated, Sample) else F.n_groups


def _best_groups(masses: Float[Array, "groups k"]) -> Int[Array, " k"]:
    """The group of each cluster that leaves the least error, or −1 for a spare cluster."""
    from optax.assignment import hungarian_algorithm  # It is slow to import, and rarely needed.

    groups, clusters = hungarian_algorithm(-jnp.nan_to_num(jax.lax.stop_gradient(masses)))
    return jnp.full(masses.shape[1], NO_GROUP, groups.dtype).at[clusters].set(groups)


def misclassified(masses: Float[Array, "groups c"], labels: Int[Array, " c"]) -> Float[Array, ""]:
    """The mass of each group in the intervals that are labelled with another."""
    return jnp.where(labels[None] != jnp.arange(len(masses))[:, None], masses, 0.0).sum()


@compiled
def _error_rate(rule: Rule, F: Distribution, *, match: Match) -> Array:
    cutoffs, labels = rule._intervals()
    count = F.n_groups if rule.names_groups else _count_groups(F, len(labels))
    masses = jnp.stack([F._measure(group).between(cutoffs) for group in range(count)])
    if not rule.names_groups:
        labels = groups_in_order(F, len(labels)) if match == "order" else _best_groups(masses)
    invalid = jnp.isnan(cutoffs).any() | jnp.isnan(masses).any()
    if isinstance(F, Sample) and F.groups is not None:
        # Traced groups could not be checked beforehand.
        invalid |= ((F.groups < 0) | (F.groups >= count)).any()
    return nan_where(invalid, misclassified(masses, labels))
