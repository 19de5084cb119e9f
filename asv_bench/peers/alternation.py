"""Time a training step, where NumPy's BLAS and the kernels take turns, against its parts."""

import importlib
import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np

from .harness import median_seconds, microseconds, table_line

# Each is (rows, features, classes).
SIZES = [(256, 128, 100), (256, 256, 1000), (2048, 128, 1000), (20_000, 64, 100)]


def measure(size, first_import):
    """Return the seconds of the two products, the loss, and all three in turn."""
    library = importlib.import_module(first_import)
    if first_import == "torch":
        library.ones(1000, 1000).softmax(1)  # starts its threads
    import xentops as xo

    rows, features, classes = size
    rng = np.random.default_rng(0)
    x, w = rng.random((rows, features), np.float32), rng.random((features, classes), np.float32)
    labels, z = rng.integers(0, classes, rows), x @ w
    dz, dw = np.empty_like(z), np.empty_like(w)

    def products():
        np.matmul(x.T, dz, out=dw)
        np.matmul(x, w, out=z)

    def loss():
        xo.cross_entropy_and_grad(z, labels, out=dz)

    samples = {loss: [], products: [], lambda: (loss(), products()): []}
    for _ in range(5):
        for call, seconds in samples.items():
            time.sleep(0.2)  # BLAS's idle threads spin for a long time
            seconds.append(median_seconds(call, 0.05))
    return [statistics.median(seconds) for seconds in samples.values()]


def main():
    print("Median microseconds.\n")
    print(table_line("(N, D, C)", "Imported first", "Loss", "Products", "In turn", "Ratio"))
    print(table_line("---", "---", *["---:"] * 4))
    context = multiprocessing.get_context("spawn")
    for first_import in ("numpy", "torch"):
        with ProcessPoolExecutor(1, context) as process:
            for size in SIZES:
                loss, products, both = times = process.submit(measure, size, first_import).result()
                ratio = f"{both / (loss + products):.2f}"
                print(table_line(str(size), first_import, *map(microseconds, times), ratio))


if __name__ == "__main__":
    main()
