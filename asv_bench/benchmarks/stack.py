"""The SciPy drop-in, other libraries' containers, Dask arrays and the import."""

import numpy as np

import xentops as xo

DASK_SHAPE = (16_384, 2048)
DASK_CHUNKS = {"whole rows": (2048, 2048), "split rows": (8192, 512)}


def dask_inputs(chunks, shape=DASK_SHAPE):
    """Return logits that are already in memory, and labels that are chunked differently."""
    import dask.array as da

    rng = da.random.default_rng(0)
    logits = rng.random(shape, np.float32, chunks=chunks)
    return logits.persist(), rng.integers(
        0, shape[1], shape[0], chunks=max(5000, shape[0] // 7)
    ).persist()


def dask_call(function, logits, labels):
    if function.startswith("cross_entropy"):
        return getattr(xo, function)(logits, labels)
    return getattr(xo, function)(logits, 1)


class Special:
    params = (["softmax", "log_softmax", "logsumexp"], ["float64", "complex128"], [10, 100_000])
    param_names = ("function", "dtype", "size")

    def setup(self, function, dtype, size):
        self.run = getattr(xo.special, function)
        self.x = np.random.default_rng(0).standard_normal(size).astype(dtype)

    def time_call(self, *_):
        self.run(self.x)


class Frames:
    params = ("float64", "Float64")
    param_names = ("dtype",)

    def setup(self, dtype):
        import pandas as pd

        self.frame = pd.DataFrame(np.random.default_rng(0).random((100_000, 10)), dtype=dtype)

    def time_softmax(self, _):
        xo.softmax(self.frame)


class Dask:
    params = (["softmax", "logsumexp", "cross_entropy_and_grad"], list(DASK_CHUNKS))
    param_names = ("function", "chunks")

    def setup(self, function, chunks):
        self.inputs = dask_inputs(DASK_CHUNKS[chunks])

    def time_build(self, function, _):
        dask_call(function, *self.inputs)

    def time_persist(self, function, _):
        import dask

        dask.persist(dask_call(function, *self.inputs))

    peakmem_persist = time_persist


def timeraw_import():
    return "import xentops", "import numpy"
