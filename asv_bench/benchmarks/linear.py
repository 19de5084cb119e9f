"""Linear cross-entropy: time and peak memory."""

import numpy as np

import xentops as xo

FUNCTIONS = ["linear_cross_entropy", "linear_cross_entropy_and_grad"]
IGNORED = -100
# Each is (rows, features, classes).
LARGE = [(2048, 768, 50_257), (8192, 64, 30_000)]
FEW_CLASSES = [(32, 10, 3), (1797, 64, 10), (200_000, 20, 2), (20_000, 784, 10)]


def make_inputs(shape, variant="plain"):
    """Return seeded float32 x and w, labels and options."""
    rows, features, classes = shape
    rng = np.random.default_rng(0)
    x = rng.standard_normal((rows, features), np.float32)
    w = rng.standard_normal((classes, features), np.float32)
    w *= features**-0.5
    labels, options = rng.integers(0, classes, rows), {}
    if variant == "half ignored":
        labels[rng.permutation(rows)[: rows // 2]] = options["ignore_index"] = IGNORED
    elif variant == "float16 w":
        w = w.astype(np.float16)
    elif variant == "transposed w":
        w = np.asfortranarray(w)
    elif variant == "all options":
        options = {"label_smoothing": 0.1, "softcap": 30.0, "z_loss": 1e-4}
        options.update(bias=np.zeros(classes, np.float32), sample_weight=rng.random(rows))
    return x, w, labels, options


def make_call(function, shape, variant="plain"):
    x, w, labels, options = make_inputs(shape, variant)
    run = getattr(xo, function)
    return lambda: run(x, w, labels, **options)


class Linear:
    params = (FUNCTIONS, FEW_CLASSES)
    param_names = ("function", "shape")

    def setup(self, *case):
        self.call = make_call(*case)

    def time_call(self, *_):
        self.call()

    def peakmem_call(self, *_):
        self.call()


class LargeVocabulary(Linear):
    params = (FUNCTIONS, [*LARGE, (20_000, 32, 10_000), (512, 64, 262_144)])
    number, repeat, rounds, warmup_time = 1, 3, 1, 0


class Variants(LargeVocabulary):
    params = (
        FUNCTIONS,
        [(1024, 128, 50_257)],
        ["plain", "half ignored", "float16 w", "transposed w", "all options"],
    )
    param_names = ("function", "shape", "variant")
