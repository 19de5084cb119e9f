"""Train a small convolutional network on scikit-learn's digits, from plain NumPy code."""

import time
from pathlib import Path

import numpy as np
from arguments import new_parser, positive
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import trange

import xentops as xo

BATCH = 64
DROP_RATE = 0.3
LEARNING_RATE = 0.01


def new_layers(rng):
    """Return weights and biases for two 3 x 3 convolutions and the classifier."""
    shapes = [(16, 1 * 3 * 3), (32, 16 * 3 * 3), (10, 32 * 2 * 2)]
    return [
        array
        for outputs, inputs in shapes
        for array in (
            rng.standard_normal((outputs, inputs), np.float32) * (2 / inputs) ** 0.5,
            np.zeros(outputs, np.float32),
        )
    ]


def convolve(images, w, bias):
    features = xo.im2col(images, 3, padding=1) @ w.T + bias
    return np.maximum(features, 0).transpose(0, 3, 1, 2)


def logits(layers, images, rng=None):
    """Score the ten digits; with a generator, as in training."""
    w1, b1, w2, b2, w3, b3 = layers
    hidden = xo.max_pool2d(convolve(images, w1, b1), 2)
    hidden = xo.avg_pool2d(convolve(hidden, w2, b2), 2).reshape(len(images), -1)
    if rng is not None:
        hidden = xo.dropout(hidden, DROP_RATE, rng=rng)
    return hidden @ w3.T + b3


def loss(layers, images, labels, rng):
    return xo.cross_entropy(logits(layers, images, rng), labels)


def train(images, labels, epochs, rng):
    """Run Adam with a cosine schedule; return the layers and each epoch's mean loss."""
    loss_and_grad = xo.jit(xo.value_and_grad(loss))
    layers = new_layers(rng)
    means, squares = ([np.zeros_like(array) for array in layers] for _ in range(2))
    history, step = [], 0
    for epoch in (bar := trange(epochs, unit="epoch")):
        rate = LEARNING_RATE * (1 + np.cos(np.pi * epoch / epochs)) / 2
        losses = []
        for batch in np.array_split(rng.permutation(len(images)), len(images) // BATCH):
            value, gradients = loss_and_grad(layers, images[batch], labels[batch], rng)
            losses.append(value)
            step += 1
            size = float(rate * (1 - 0.999**step) ** 0.5 / (1 - 0.9**step))
            for array, mean, square, g in zip(layers, means, squares, gradients, strict=True):
                mean += 0.1 * (g - mean)
                square += 0.001 * (g * g - square)
                array -= size * mean / (np.sqrt(square) + 1e-8)
        history.append(np.mean(losses))
        bar.set_postfix(loss=f"{history[-1]:.3f}", refresh=False)
    return layers, history


def save_plot(history, path):
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    axes.semilogy(range(1, len(history) + 1), history)
    axes.set(xlabel="epoch", ylabel="training loss", title="A convolutional network on digits")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, format=path.suffix[1:] or "png")


def main():
    parser = new_parser(__doc__)
    parser.add_argument("--epochs", type=positive(int), default=30, help="passes over the digits")
    parser.add_argument("--seed", type=int, default=0, help="for weights, batches and dropout")
    parser.add_argument(
        "--plot", type=Path, default=Path("build", "convnet_loss.png"), help="the image to write"
    )
    args = parser.parse_args()
    if args.seed < 0:
        parser.error(f"argument --seed: must be at least 0, got {args.seed}")

    digits = load_digits()
    images = digits.images[:, None].astype(np.float32) / 16
    x, x_test, y, y_test = train_test_split(
        images, digits.target, random_state=0, stratify=digits.target
    )
    start = time.perf_counter()
    layers, history = train(x, y, args.epochs, np.random.default_rng(args.seed))
    print(f"trained on {len(y)} digits in {time.perf_counter() - start:.2f} s")
    accuracy = np.mean(logits(layers, x_test).argmax(axis=1) == y_test)
    print(f"accuracy on {len(y_test)} held-out digits: {accuracy:.2%}")
    try:
        save_plot(history, args.plot)
    except (OSError, ValueError) as error:
        parser.error(f"cannot write {args.plot}: {error}")
    print(f"the loss is plotted in {args.plot}")


if __name__ == "__main__":
    main()
