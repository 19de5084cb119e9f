"""Small digests of results, to compare them between processes and with stored runs."""

import numpy as np

TOLERANCES = {"float32": 1e-3, "float64": 1e-9}


def digest(result):
    """Return each array's dtype, shape and, as values, a seeded sample and its root mean square."""
    if isinstance(result, tuple | list):
        return [entry for part in result for entry in digest(part)]
    array = np.asarray(result)
    values = array.ravel().astype(float)
    sample = np.random.default_rng(0).choice(values, min(values.size, 100), replace=False)
    return [[array.dtype.name, list(array.shape), [*sample.tolist(), np.mean(values**2) ** 0.5]]]


def difference(ours, theirs):
    """Return the largest difference, relative to its array's scale; inf for unlike arrays."""
    if [entry[:2] for entry in ours] != [entry[:2] for entry in theirs]:
        return np.inf
    pairs = [(np.array(a[2]), np.array(b[2])) for a, b in zip(ours, theirs, strict=True)]
    return np.max([abs(a - b).max() / abs(b).max() for a, b in pairs])


def tolerance(digested):
    return max(TOLERANCES[dtype] for dtype, _, _ in digested)
