"""Sums and maxima over the paths of a hidden Markov model or a linear-chain CRF."""

from typing import Any

from numpy.typing import ArrayLike

from .derivatives import MARGINALS, PATH, SCORES


def chain_logsumexp(
    emissions: ArrayLike,
    transitions: ArrayLike,
    initial: ArrayLike | None = None,
    *,
    lengths: ArrayLike | None = None,
) -> Any:
    """Return the logsumexp of all paths' scores: an HMM's log-likelihood, or a CRF's normaliser.

    A path s scores ``initial[s[0]] + sum(emissions[t, s[t]]) + sum(transitions[s[t - 1], s[t]])``.
    Nothing need be normalised, and -inf rules a path out.

    Parameters
    ----------
    emissions : array_like, shape (..., T, K)
        A score per step and state. Its dtype decides that of the results.
    transitions : array_like, shape (K, K)
        Indexed as [from, to].
    initial : array_like, shape (K,), optional
        By default 0.
    lengths : array_like of int, shape (...), optional
        Each sequence's number of steps, from 0 to T. Later emissions are ignored.

    Returns
    -------
    ndarray or scalar
        Of shape (...), and -inf where no path is possible.

    Examples
    --------
    >>> np.exp(xo.chain_logsumexp(np.zeros((2, 3, 2)), np.zeros((2, 2)), lengths=[3, 1]))
    array([8., 2.])
    """
    return SCORES.call((emissions, transitions, initial, lengths))[0]


def chain_marginals(
    emissions: ArrayLike,
    transitions: ArrayLike,
    initial: ArrayLike | None = None,
    *,
    lengths: ArrayLike | None = None,
) -> Any:
    """Return `chain_logsumexp`, and each sequence's gradients of it.

    Parameters
    ----------
    emissions, transitions, initial, lengths
        As for `chain_logsumexp`.

    Returns
    -------
    log_z : ndarray or scalar, shape (...)
    states : ndarray, shape (..., T, K)
        The probability of each state at each step; 0 past a sequence's length.
    pairs : ndarray, shape (..., K, K)
        How often each transition is expected. Both are 0 if no path is possible.

    Examples
    --------
    >>> log_z, states, pairs = xo.chain_marginals(np.zeros((2, 2)), [[0, 0], [-np.inf, 0]])
    >>> 3 * states
    array([[2., 1.],
           [1., 2.]])
    """
    return MARGINALS.call((emissions, transitions, initial, lengths))


def chain_argmax(
    emissions: ArrayLike,
    transitions: ArrayLike,
    initial: ArrayLike | None = None,
    *,
    lengths: ArrayLike | None = None,
) -> Any:
    """Return the best path and its score, by Viterbi's algorithm.

    Parameters
    ----------
    emissions, transitions, initial, lengths
        As for `chain_logsumexp`.

    Returns
    -------
    score : ndarray or scalar, shape (...)
    path : ndarray of int64, shape (..., T)
        -1 past a sequence's length, and throughout if its score is -inf or NaN.

    Examples
    --------
    >>> xo.chain_argmax([[0.0, 1.0], [3.0, 0.0], [0.0, 1.0]], [[0, 0], [-np.inf, 0]])
    (np.float64(4.0), array([0, 0, 1]))
    """
    return PATH.call((emissions, transitions, initial, lengths))
