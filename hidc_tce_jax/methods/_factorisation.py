"""Bayesian probabilistic tensor factorisation, by Gibbs sampling.

The tensor is attributes x objects x features, and only some (attribute, object) rows are known:
w[a, o, j] ~ Normal(sum_r U[a, r] V[o, r] T[j, r], 1 / precision). The rows of each factor share a
Gaussian, whose mean and precision have a Gaussian-Wishart prior with mean 0, identity scale, and as
many degrees of freedom as the rank.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import cho_solve, solve_triangular
from jaxtyping import Array, Float, Int, PRNGKeyArray

# The Wishart prior of the noise's precision.
_NOISE_SCALE, _NOISE_FREEDOM = 2.0, 1.0
# Keeps a badly conditioned precision matrix positive definite in float32.
_JITTER = 1e-5
# Shrinks the main effect of a label that has few known rows.
_RIDGE = 0.3


class Factors(NamedTuple):
    attributes: Float[Array, "*samples attributes rank"]  # U
    objects: Float[Array, "*samples objects rank"]  # V
    features: Float[Array, "*samples size rank"]  # T


def reconstruct(factors: Factors, pairs: Int[Array, "n 2"]) -> Float[Array, "n size"]:
    return (factors.attributes[pairs[:, 0]] * factors.objects[pairs[:, 1]]) @ factors.features.T


def main_effects(
    pairs: Int[np.ndarray, "known 2"], rows: Float[np.ndarray, "known size"], shape: tuple[int, int]
) -> tuple[Float[np.ndarray, "attributes size"], Float[np.ndarray, "objects size"]]:
    """Fits a vector to each label, so that an attribute's plus an object's is near their row."""
    design = np.hstack([np.eye(count)[ids] for count, ids in zip(shape, pairs.T, strict=True)])
    mean = rows.mean(axis=0)
    gram = design.T @ design + _RIDGE * np.eye(sum(shape))
    effects = np.linalg.solve(gram, design.T @ (rows - mean)) + mean / 2
    return effects[: shape[0]].astype(np.float32), effects[shape[0] :].astype(np.float32)


def gibbs_sweep(
    key: PRNGKeyArray,
    factors: Factors,
    pairs: Int[Array, "known 2"],
    rows: Float[Array, "known size"],
    known: Float[Array, " known"],
) -> Factors:
    """Draws the noise, U, V and T in turn, each given the rest. Rows with `known` 0 are ignored."""
    noise_key, u_key, v_key, t_key = jax.random.split(key, 4)
    (u, v, t), (a, o) = factors, pairs.T
    with jax.default_matmul_precision("highest"):
        error = jnp.sum(known[:, None] * (rows - reconstruct(factors, pairs)) ** 2)
        freedom = _NOISE_FREEDOM + known.sum() * rows.shape[1]
        noise = 2 * jax.random.gamma(noise_key, freedom / 2) / (1 / _NOISE_SCALE + error)
        weights = noise * known[:, None]

        def evidence(index: Array, count: int, other: Array) -> tuple[Array, Array]:
            """Returns for each row of one factor the sums over the known pairs that it is in."""
            membership = jax.nn.one_hot(index, count)
            gram = jnp.einsum("ng,nr,ns->grs", membership, weights * other, other)
            return gram * (t.T @ t)[None], membership.T @ (weights * other * (rows @ t))

        u = _draw_factor(u_key, u, *evidence(a, len(u), v[o]))
        v = _draw_factor(v_key, v, *evidence(o, len(v), u[a]))
        weighted = weights * u[a] * v[o]
        t = _draw_factor(t_key, t, (weighted.T @ (u[a] * v[o]))[None], rows.T @ weighted)
    return Factors(u, v, t)


def _draw_factor(
    key: PRNGKeyArray,
    factor: Float[Array, "rows rank"],
    gram: Float[Array, "#rows rank rank"],
    projection: Float[Array, "rows rank"],
) -> Float[Array, "rows rank"]:
    """Draws the rows' shared prior, and then each row from its regression's posterior."""
    prior_key, row_key = jax.random.split(key)
    mean, precision = draw_prior(prior_key, factor)
    roots = _cholesky(precision[None] + gram)
    targets = (projection + (precision @ mean)[None]).reshape(len(roots), -1, len(mean)).mT
    return _gaussian(row_key, roots, cho_solve((roots, True), targets)).mT.reshape(factor.shape)


def draw_prior(
    key: PRNGKeyArray, factor: Float[Array, "rows rank"]
) -> tuple[Float[Array, " rank"], Float[Array, "rank rank"]]:
    """Draws a mean and a precision for a factor's rows, from their Gaussian-Wishart posterior."""
    diagonal_key, triangle_key, mean_key = jax.random.split(key, 3)
    count, rank = factor.shape
    average = factor.mean(axis=0)
    centred = factor - average[None]
    scatter = centred.T @ centred + count / (count + 1) * jnp.outer(average, average)
    # Bartlett's decomposition of a Wishart draw, whose scale is the inverse of I + scatter.
    squares = jax.random.chisquare(diagonal_key, rank + count - jnp.arange(rank))
    bartlett = jnp.tril(jax.random.normal(triangle_key, (rank, rank)), -1) + jnp.diag(squares**0.5)
    root = solve_triangular(_cholesky(jnp.eye(rank) + scatter), bartlett, trans="T", lower=True)
    precision = root @ root.T
    centre = count / (count + 1) * average[:, None]
    return _gaussian(mean_key, _cholesky((count + 1) * precision), centre)[:, 0], precision


def _gaussian(
    key: PRNGKeyArray, root: Float[Array, "*batch rank rank"], means: Float[Array, "*batch rank n"]
) -> Float[Array, "*batch rank n"]:
    """Draws around each column of `means`, with the precision `root @ root.T`."""
    return means + solve_triangular(
        root, jax.random.normal(key, means.shape), trans="T", lower=True
    )


def _cholesky(matrix: Float[Array, "*batch rank rank"]) -> Float[Array, "*batch rank rank"]:
    diagonal = jnp.broadcast_to(jnp.eye(matrix.shape[-1]), matrix.shape)
    return jnp.linalg.cholesky(matrix * (1 + _JITTER * diagonal))
