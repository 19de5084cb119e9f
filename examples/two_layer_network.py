"""Train a two-layer network on scikit-learn's digits, from a loss written in plain NumPy."""

import time

import numpy as np
from arguments import new_parser, positive
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import xentops as xo

HIDDEN, CLASSES, BATCH = 64, 10, 64


def probabilities(params, x):
    hidden = np.maximum(x @ params["w1"] + params["b1"], 0)
    e = np.exp(hidden @ params["w2"] + params["b2"])
    return e / e.sum(axis=1, keepdims=True)


def loss(params, x, y):
    return -np.log(probabilities(params, x)[np.arange(len(y)), y]).mean()


@xo.jit
def step(params, x, y, rate):
    value, gradients = xo.value_and_grad(loss)(params, x, y)
    return value, {name: params[name] - rate * gradients[name] for name in params}


def main():
    parser = new_parser(__doc__)
    parser.add_argument("--epochs", type=positive(int), default=40, help="passes over the digits")
    parser.add_argument("--explain", action="store_true", help="print the plan of a step")
    args = parser.parse_args()

    images, labels = load_digits(return_X_y=True)
    x, x_test, y, y_test = train_test_split(images / 16, labels, random_state=0)
    rng = np.random.default_rng(0)
    params = {
        "w1": rng.normal(0, (2 / x.shape[1]) ** 0.5, (x.shape[1], HIDDEN)),
        "b1": np.zeros(HIDDEN),
        "w2": rng.normal(0, HIDDEN**-0.5, (HIDDEN, CLASSES)),
        "b2": np.zeros(CLASSES),
    }
    if args.explain:
        print(xo.explain(step, params, x[:BATCH], y[:BATCH], 0.5))

    start = time.perf_counter()
    for epoch in range(1, args.epochs + 1):
        rate, values = 0.5 / (1 + epoch / 20), []
        for rows in np.array_split(rng.permutation(len(y)), len(y) // BATCH):
            value, params = step(params, x[rows], y[rows], rate)
            values.append(value)
        if epoch % 10 == 0:
            print(f"epoch {epoch}: loss {np.mean(values):.4f}")
    seconds = time.perf_counter() - start
    accuracy = np.mean(probabilities(params, x_test).argmax(axis=1) == y_test)
    print(f"test accuracy {accuracy:.3f} after {seconds:.2f} s")


if __name__ == "__main__":
    main()
