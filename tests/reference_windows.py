"""Pooling and patches in plain NumPy, one tap of the kernel at a time."""

import numpy as np


def pair(value):
    return tuple(np.broadcast_to(value, 2).tolist())


def count(size, kernel, stride, padding=0, dilation=1, ceil_mode=False):
    """Slide the window until it no longer fits."""
    n, reach = 0, (kernel - 1) * dilation + 1
    while n * stride + reach <= size + 2 * padding:
        n += 1
    left_over = (n - 1) * stride + reach < size + 2 * padding
    return n + (ceil_mode and left_over and n * stride < size + padding)


def taps(shape, kernel, stride, padding, dilation=1, ceil_mode=False):
    """Yield each tap's rows (Ho, 1), columns (Wo,), whether it is in the image, and in the pad."""
    (kh, kw), (ph, pw), (dh, dw) = pair(kernel), pair(padding), pair(dilation)
    options = zip(shape[2:], *map(pair, (kernel, stride, padding, dilation)), strict=True)
    tops, lefts = (np.arange(count(*o, ceil_mode)) * o[2] - o[3] for o in options)
    height, width = shape[2:]
    for i in range(kh):
        for j in range(kw):
            h, w = tops[:, None] + i * dh, lefts + j * dw
            inside = (h >= 0) & (h < height) & (w >= 0) & (w < width)
            padded = (h < height + ph) & (w < width + pw)
            yield h.clip(0, height - 1), w.clip(0, width - 1), inside, padded


def max_pool(x, kernel, stride, padding, ceil_mode):
    x, best, index = x.astype(np.float64), -np.inf, -1
    for h, w, inside, _ in taps(x.shape, kernel, stride, padding, 1, ceil_mode):
        value = x[:, :, h, w]
        better = inside & ((value > best) | np.isnan(value) | (index < 0))
        best, index = np.where(better, value, best), np.where(better, h * x.shape[3] + w, index)
    return best, index


def max_pool_grad(dy, indices, shape):
    result = np.zeros((*shape[:2], shape[2] * shape[3]))
    n, c = np.indices(dy.shape, sparse=True)[:2]
    np.add.at(result, (n, c, indices), dy.astype(np.float64))
    return result.reshape(shape)


def _divisors(all_taps, count_include_pad):
    return sum(padded if count_include_pad else inside for _, _, inside, padded in all_taps)


def avg_pool(x, kernel, stride, padding, ceil_mode, count_include_pad):
    all_taps = list(taps(x.shape, kernel, stride, padding, 1, ceil_mode))
    x = x.astype(np.float64)
    total = sum(np.where(inside, x[:, :, h, w], 0) for h, w, inside, _ in all_taps)
    return total / _divisors(all_taps, count_include_pad)


def _add_tap(images, values, h, w, inside):
    rows, columns = inside.any(1), inside.any(0)
    images[:, :, h[rows], w[columns]] += values[:, :, rows][..., columns]


def avg_pool_grad(dy, shape, kernel, stride, padding, ceil_mode, count_include_pad):
    all_taps = list(taps(shape, kernel, stride, padding, 1, ceil_mode))
    shares, result = dy.astype(np.float64) / _divisors(all_taps, count_include_pad), np.zeros(shape)
    for h, w, inside, _ in all_taps:
        _add_tap(result, shares, h, w, inside)
    return result


def im2col(x, kernel, stride, padding, dilation):
    x, all_taps = x.astype(np.float64), taps(x.shape, kernel, stride, padding, dilation)
    planes = np.stack([np.where(inside, x[:, :, h, w], 0) for h, w, inside, _ in all_taps], -1)
    planes = planes.transpose(0, 2, 3, 1, 4)
    return planes.reshape(*planes.shape[:3], -1)


def col2im(cols, shape, kernel, stride, padding, dilation):
    planes = cols.astype(np.float64).reshape(*cols.shape[:3], shape[1], -1).transpose(4, 0, 3, 1, 2)
    result = np.zeros(shape)
    for values, tap in zip(planes, taps(shape, kernel, stride, padding, dilation), strict=True):
        _add_tap(result, values, *tap[:3])
    return result
