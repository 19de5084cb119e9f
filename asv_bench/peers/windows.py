"""Pooling, patches and dropout beside plain NumPy, PyTorch and jitted JAX.

A window is (kernel, stride, padding). Patches are timed in each peer's own layout where it has a
function for them. Gradients get the forward pass' results for free.
"""

import functools

import numpy as np

from ..benchmarks.windows import DRAWS, PATCHES, POOLS, RATE, make_call, make_input
from .draws import rng, sizes
from .harness import Case, main

RANDOM_CASES = 6  # per function
LARGE = (32, 64, 56, 56)
POOLED = [
    ((1, 1, 8, 8), (2, 2, 0), {}),
    ((64, 16, 8, 8), (2, 2, 0), {}),
    ((128, 32, 28, 28), (2, 2, 0), {}),
    (LARGE, (2, 2, 0), {}),
    (LARGE, (3, 2, 1), {}),
    (LARGE, (3, 2, 1), {"layout": "NHWC"}),
    ((8, 64, 56, 56), (3, 2, 1), {"dtype": "float64"}),
    ((8, 256, 20, 20), (5, 1, 2), {}),
    ((32, 512, 7, 7), (7, 7, 0), {}),
    ((1, 3, 1080, 1920), (3, 3, 0), {}),
]
UNFOLDED = [
    ((1, 1, 8, 8), (3, 1, 1), {}),
    ((64, 1, 28, 28), (5, 1, 2), {}),
    ((64, 16, 8, 8), (3, 1, 1), {}),
    ((64, 16, 8, 8), (3, 1, 1), {"layout": "NHWC"}),
    (LARGE, (3, 1, 1), {}),
    ((4, 64, 28, 28), (3, 1, 1), {"dtype": "float64"}),
    ((4, 3, 224, 224), (7, 2, 3), {}),
    ((8, 3, 224, 224), (16, 16, 0), {}),
]
DRAWN = [
    ((32, 10), (), {}),
    ((256, 1024), (), {}),
    ((256, 1024), (), {"dtype": "float64"}),
    (LARGE, (), {}),
    (LARGE, (), {"layout": "NHWC"}),
]


def new_case(function, shape, window, more, note=""):
    label = " ".join([more.get("dtype", "float32"), str(shape), more.get("layout", "")]).strip()
    label += " kernel {} stride {} padding {}".format(*window) if window else ""
    return Case(function, label + note, {"shape": shape, "window": window, **more})


def random_case(function):
    kernel = int(rng.choice([2, 2, 3, 3, 3, 4, 5, 7]))
    window = kernel, int(rng.choice([1, 2, kernel])), int(rng.integers(kernel // 2 + 1))
    most = 8_000_000 // ((kernel // window[1] + 1) ** 2 if function in PATCHES else 2)
    shape = sizes((1, 256), (1, 512), (kernel, 300), (kernel, 300), most=most)
    more = {"dtype": "float64"} if rng.random() < 0.3 else {}
    more |= {"layout": "NHWC"} if rng.random() < 0.25 else {}
    return new_case(function, shape, () if function in DRAWS else window, more, ", random")


CASES = [
    case
    for functions, inputs in ((POOLS, POOLED), (PATCHES, UNFOLDED), (DRAWS, DRAWN))
    for function in functions
    for case in [
        *(
            new_case(function, *given)
            for given in inputs
            if function != "bernoulli" or not given[2]
        ),
        *(random_case(function) for _ in range(RANDOM_CASES)),
    ]
]


def pad_widths(padding):
    return (0, 0), (0, 0), (padding, padding), (padding, padding)


def tap_slices(shape, kernel, stride, padding):
    """Index the padded images at each tap of every window."""
    height, width = (size + 2 * padding - kernel + 1 for size in shape[2:])
    return [
        (..., slice(i, i + height, stride), slice(j, j + width, stride))
        for i in range(kernel)
        for j in range(kernel)
    ]


def numpy_draw(function, x):
    random = np.random.default_rng(1).random
    mask, scale = random(x.shape) >= RATE, 1 / (1 - RATE)
    return {
        "dropout": lambda: x * (random(x.shape, np.float32) >= RATE) * scale,
        "dropout_grad": lambda: x * mask * scale,
        "bernoulli": lambda: random(x.shape, np.float32) < RATE,
    }[function]


def numpy_call(case):
    x, given = make_input(case.function, **case.settings)
    if case.function in DRAWS:
        return numpy_draw(case.function, x)
    kernel, stride, padding = case.settings["window"]
    taps, (n, c, height, width) = tap_slices(x.shape, kernel, stride, padding), x.shape

    def padded(fill=0):
        return np.pad(x, pad_widths(padding), constant_values=fill) if padding else x

    def fold(ufunc, images):
        if (kernel, kernel) == images.shape[2:]:
            return ufunc.reduce(images, (2, 3), keepdims=True)
        return functools.reduce(ufunc, (images[tap] for tap in taps))

    def spread(parts):
        images = np.zeros((n, c, height + 2 * padding, width + 2 * padding), x.dtype)
        for tap, part in zip(taps, parts, strict=True):
            images[tap] += part
        return images[..., padding : padding + height, padding : padding + width]

    def im2col():
        view = np.lib.stride_tricks.sliding_window_view(padded(), (kernel, kernel), (2, 3))
        return view[:, :, ::stride, ::stride].transpose(0, 2, 3, 1, 4, 5).copy()

    return {
        "max_pool2d": lambda: fold(np.maximum, padded(-np.inf)),
        "avg_pool2d": lambda: fold(np.add, padded()) / kernel**2,
        "avg_pool2d_grad": lambda: spread([given / kernel**2] * kernel**2),
        "im2col": im2col,
        "col2im": lambda: spread(given.reshape(*given.shape[:3], c, -1).transpose(4, 0, 3, 1, 2)),
    }.get(case.function)


def torch_call(case):
    import torch

    functional, aten = torch.nn.functional, torch.ops.aten
    x, given = map(torch.from_numpy, make_input(case.function, **case.settings))
    window = [[option] * 2 for option in case.settings["window"]]
    if case.function == "max_pool2d_grad":
        indices = functional.max_pool2d(x, *window, return_indices=True)[1]
        backward = aten.max_pool2d_with_indices_backward.default
        return lambda: backward(given, x, *window, [1, 1], False, indices)
    if case.function == "dropout_grad":
        mask = torch.rand_like(x) >= RATE
        return lambda: aten.native_dropout_backward.default(x, mask, 1 / (1 - RATE))
    if case.function in PATCHES:
        window = [window[0], 1, window[2], window[1]]
    if case.function == "col2im":
        given = functional.unfold(x, *window)
    return {
        "max_pool2d": lambda: functional.max_pool2d(x, *window),
        "max_pool2d indices": lambda: functional.max_pool2d(x, *window, return_indices=True),
        "avg_pool2d": lambda: functional.avg_pool2d(x, *window),
        "avg_pool2d_grad": lambda: aten.avg_pool2d_backward.default(
            given, x, *window, False, True, None
        ),
        "im2col": lambda: functional.unfold(x, *window),
        "col2im": lambda: functional.fold(given, x.shape[2:], *window),
        "dropout": lambda: functional.dropout(x, RATE),
        "bernoulli": lambda: torch.empty(x.shape, dtype=torch.bool).bernoulli_(RATE),
    }[case.function]


def jax_windows(function, x, given, window, channels_last):
    """Return a function to jit, and its arguments."""
    import jax
    import jax.numpy as jnp

    kernel, stride, padding = window
    shape, taps = x.shape, tap_slices(x.shape, *window)
    axes = (0, 2, 3, 1) if channels_last and function in POOLS else (0, 1, 2, 3)
    geometry = [(1, 1, kernel, kernel), (1, 1, stride, stride), pad_widths(padding)]
    geometry = [[option[axis] for axis in axes] for option in geometry]
    x, given = (array.transpose(axes).copy() for array in (x, given))

    def maxima(x):
        return jax.lax.reduce_window(x, -np.inf, jax.lax.max, *geometry)

    def means(x):
        return jax.lax.reduce_window(x, 0.0, jax.lax.add, *geometry) / kernel**2

    def patches(x):
        padded = jnp.pad(x, pad_widths(padding))
        stacked = jnp.stack([padded[tap] for tap in taps], -1).transpose(0, 2, 3, 1, 4)
        return stacked.reshape(*stacked.shape[:3], shape[1] * len(taps))

    forward = {"max": maxima, "avg": means}.get(function[:3], patches)
    if function.endswith("_grad") or function == "col2im":
        return lambda x, given: jax.vjp(forward, x)[1](given)[0], (x, given)
    return forward, (x,)


def jax_call(case):
    import jax
    import jax.numpy as jnp

    jax.config.update("jax_enable_x64", True)
    function, settings = case.function, case.settings
    x, given = make_input(function, **settings)
    shape, keep = x.shape, np.float32(1 - RATE)

    def drop(x, mask):
        return jnp.where(mask, x / keep, 0)

    if function == "max_pool2d indices":
        return None
    if function not in DRAWS:
        run, args = jax_windows(function, x, given, settings["window"], "layout" in settings)
    elif function == "dropout_grad":
        run, args = drop, (x, np.random.default_rng(1).random(shape) < keep)
    elif function == "dropout":
        run = lambda x, key: drop(x, jax.random.bernoulli(key, keep, shape))  # noqa: E731
        args = x, jax.random.key(0)
    else:
        run, args = lambda key: jax.random.bernoulli(key, 1 - keep, shape), (jax.random.key(0),)
    run, args = jax.jit(run), jax.device_put(args)
    return lambda: run(*args).block_until_ready()


def floor_call(case):
    """Read the inputs' bytes once and fill new arrays of the results' size, on threads."""
    import torch

    given = make_input(case.function, **case.settings)[1]
    extra = {"max_pool2d_grad": 8, "dropout_grad": 1}.get(case.function, 0)  # indices or a mask
    source = torch.ones(given.size * (given.itemsize + extra) // 4 * (case.function != "bernoulli"))
    results = make_call(case.function, **case.settings)()
    sizes = [r.nbytes // 4 for r in (results if isinstance(results, tuple) else [results])]
    return lambda: (source.sum(), [torch.from_numpy(np.empty(n, "f")).fill_(1) for n in sizes])


LIBRARIES = {
    "xentops": lambda case: make_call(case.function, **case.settings),
    "NumPy": numpy_call,
    "PyTorch": torch_call,
    "JAX": jax_call,
    "floor": floor_call,
}

if __name__ == "__main__":
    main(__spec__.name)
