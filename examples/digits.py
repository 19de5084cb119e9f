"""Fit a softmax classifier to scikit-learn's digits with SciPy's optimiser and xentops' loss."""

import argparse
import statistics
import time

import numpy as np
import scipy.optimize
import scipy.special
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split
from threadpoolctl import threadpool_limits

import xentops as xo

CLASSES = 10


def scipy_loss_and_grad(logits, labels):
    rows = np.arange(len(labels))
    log_probabilities = scipy.special.log_softmax(logits, axis=1)
    grad = np.exp(log_probabilities)
    grad[rows, labels] -= 1
    return -log_probabilities[rows, labels].mean(), grad / len(labels)


def fit(loss_and_grad, features, labels):
    """Minimise scikit-learn's objective for C=1. The last feature is 1, and has no penalty."""
    penalty = np.full((features.shape[1], 1), 1 / len(labels))
    penalty[-1] = 0

    def objective(flat):
        weights = flat.reshape(-1, CLASSES)
        loss, grad = loss_and_grad(features @ weights, labels)
        loss += 0.5 * np.sum(penalty * weights**2)
        return loss, (features.T @ grad + penalty * weights).ravel()

    start = np.zeros(features.shape[1] * CLASSES)
    result = scipy.optimize.minimize(objective, start, jac=True, method="L-BFGS-B")
    return result.x.reshape(-1, CLASSES)


def compare(what, call, repeats):
    """Print the median time of `call` with either loss, taking turns."""
    seconds = {xo.cross_entropy_and_grad: [], scipy_loss_and_grad: []}
    for _ in range(repeats):
        for loss_and_grad, samples in seconds.items():
            start = time.perf_counter()
            call(loss_and_grad)
            samples.append(time.perf_counter() - start)
    ours, scipys = (1e3 * statistics.median(samples) for samples in seconds.values())
    print(f"{what}: {ours:.3g} ms, with SciPy's loss {scipys:.3g} ms: {scipys / ours:.1f}x")


# NumPy and SciPy each bring a BLAS, whose idle threads fight over the cores when they take turns.
@threadpool_limits.wrap(limits=1, user_api="blas")
def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    xo.show_config()
    images, labels = load_digits(return_X_y=True)
    features = np.column_stack([images / 16, np.ones(len(images))])
    x, x_test, y, y_test = train_test_split(features, labels, random_state=0, stratify=labels)

    weights = fit(xo.cross_entropy_and_grad, x, y)
    accuracy = np.mean((x_test @ weights).argmax(axis=1) == y_test)
    theirs = LogisticRegression(max_iter=1000).fit(x[:, :-1], y).score(x_test[:, :-1], y_test)
    print(f"\ntest accuracy on {len(y_test)} digits: {accuracy:.2%}, scikit-learn {theirs:.2%}")

    logits = x @ weights
    compare("loss and gradient", lambda loss_and_grad: loss_and_grad(logits, y), 200)
    compare("the whole fit", lambda loss_and_grad: fit(loss_and_grad, x, y), 5)


if __name__ == "__main__":
    main()
