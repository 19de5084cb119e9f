"""Train a softmax classifier on a local Dask cluster, from files several times its memory.

The data are random and go to a temporary folder, which is removed at the end.
"""

import math
import resource
import shutil
import sys
import tempfile
import time

import dask
import dask.array as da
import numpy as np
from arguments import new_parser, positive
from dask.distributed import Client, LocalCluster

import xentops as xo

FEATURES, CLASSES, CHUNK_ROWS = 256, 100, 16_384
LEAST_MEGABYTES = 200  # a worker's libraries and a few chunks


def make_data(folder, rows):
    """Write features, and the labels that a hidden linear model gives them; return both lazily."""
    shape, chunks = (rows, FEATURES), (CHUNK_ROWS, FEATURES)
    x = da.random.default_rng(0).random(shape, np.float32, chunks=chunks) - 0.5
    da.to_npy_stack(f"{folder}/x", x)
    x = da.from_npy_stack(f"{folder}/x", mmap_mode=None)
    hidden = np.random.default_rng(1).standard_normal((FEATURES, CLASSES), np.float32)
    da.to_npy_stack(f"{folder}/labels", (x @ hidden).argmax(axis=1))
    return x, da.from_npy_stack(f"{folder}/labels", mmap_mode=None)


def train(x, labels, steps):
    w = np.zeros((CLASSES, FEATURES), np.float32)
    for step in range(steps):
        start = time.perf_counter()
        loss, dw, best = xo.linear_cross_entropy_and_grad(x, w, labels, wrt="w", return_argmax=True)
        loss, dw, accuracy = dask.compute(loss, dw, (best == labels).mean())
        w -= 500 * dw
        seconds = time.perf_counter() - start
        print(f"step {step}: loss {loss:.4f}, accuracy {accuracy:.1%}, {seconds:.1f} s", flush=True)


def peak_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )


def main():
    parser = new_parser(__doc__)
    parser.add_argument("--gigabytes", type=positive(float), default=4, help="of features on disk")
    parser.add_argument("--workers", type=positive(int), default=2, help="processes")
    parser.add_argument(
        "--worker-megabytes", type=positive(int), default=400, help="each one's memory limit"
    )
    parser.add_argument("--steps", type=positive(int), default=4, help="of gradient descent")
    args = parser.parse_args()
    free = shutil.disk_usage(tempfile.gettempdir()).free / 1e9
    if args.gigabytes > free:
        parser.error(
            f"{tempfile.gettempdir()} has {free:.1f} GB free; lower --gigabytes or set TMPDIR"
        )
    if args.worker_megabytes < LEAST_MEGABYTES:
        parser.error(f"--worker-megabytes must be at least {LEAST_MEGABYTES}, or Dask stalls")
    with (
        tempfile.TemporaryDirectory() as folder,
        LocalCluster(
            n_workers=args.workers,
            threads_per_worker=1,
            memory_limit=args.worker_megabytes * 10**6,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},  # the scheduler's status port
        ) as cluster,
        Client(cluster) as client,
    ):
        print(f"writing {args.gigabytes:g} GB to {folder}", flush=True)
        train(*make_data(folder, math.ceil(args.gigabytes * 1e9 / (4 * FEATURES))), args.steps)
        for address, peak in client.run(peak_bytes).items():
            print(f"worker {address}: peak {peak / 1e6:.0f} of {args.worker_megabytes} MB")


if __name__ == "__main__":
    main()
