"""Blur, resize and stencils. An image is one plane, or has its three channels last, as OpenCV has them."""

import importlib

import numpy as np

from benchmarks.case import case

IMAGES = {
    "small": (64, 64),
    "large": (1080, 1920),
    "large_on_gpu": (4096, 8192),
    "libraries": ("accy", "opencv", "numpy", "torch", "torch.compile", "jax"),
    "libraries_on_gpu": ("accy", "numpy", "torch", "torch.compile", "jax"),
}
# OpenCV and PyTorch filter bytes in fixed point, and all the peers place pixel centres in float32.
BYTES = IMAGES | {"checked": lambda x: x.astype(np.float64), "tolerance": 0.015}
RESIZED = IMAGES | {"answer": "torch", "tolerance": 2e-3}


def picture(lib, height, width, colour):
    if colour:
        return lib.array(lib.rng.integers(256, size=(height, width, 3), dtype=np.uint8))
    return lib.normal(height, width)


def ndimage(lib):
    return importlib.import_module("scipy.ndimage" if lib.device == "cpu" else "cupyx.scipy.ndimage")


def on_planes(function, colour):
    """For PyTorch, which takes (batch, channels, height, width), and keeps the order of their memory."""
    if colour:
        return lambda x: function(x.permute(2, 0, 1)[None])[0].permute(1, 2, 0)
    return lambda x: function(x[None, None])[0, 0]


def shifted_sum(xp, x, weights):
    """A stencil with repeated edges. XLA fuses this form, and runs it faster than a convolution."""
    (height, width), (down, across) = x.shape[:2], weights.shape
    x = xp.pad(x, [(down // 2,) * 2, (across // 2,) * 2, (0, 0)][: x.ndim], mode="edge")
    return sum(weights[i, j] * x[i : i + height, j : j + width] for i, j in np.ndindex(down, across))


def blur(lib, height, width, sigma, colour):
    radius, xp = int(4 * sigma + 0.5), lib.xp
    bell = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2)
    bell = (bell / bell.sum()).astype(np.float32)
    filters = lib.array(np.tile(bell, (3 if colour else 1, 1, 1, 1))) if lib.family == "torch" else None

    def torch(x):
        y = lib.functional.pad(x.float(), (radius,) * 4, mode="replicate")
        for weights in (filters, filters.mT):
            y = lib.functional.conv2d(y, weights, groups=len(filters))
        return y.round().byte() if colour else y

    def jax(x):
        y = shifted_sum(xp, shifted_sum(xp, x.astype(xp.float32), bell[None]), bell[:, None])
        return y.round().astype(x.dtype) if colour else y

    return lib.work(
        picture(lib, height, width, colour),
        accy=lambda x: xp.image.gaussian_blur(x, sigma, axes=(0, 1)),
        opencv=lambda x: lib.cv2.GaussianBlur(
            x, (len(bell),) * 2, sigma, borderType=lib.cv2.BORDER_REPLICATE
        ),
        numpy=lambda x: ndimage(lib).gaussian_filter(x, (sigma, sigma, 0)[: x.ndim], mode="nearest"),
        torch=on_planes(torch, colour),
        jax=jax,
    )


def resize(lib, height, width, scale, colour, antialias=False):
    size = round(height * scale), round(width * scale)

    def torch(x):
        bytes_on_gpu = colour and lib.device != "cpu"
        y = lib.functional.interpolate(
            x.float() if bytes_on_gpu else x, size, mode="bilinear", antialias=antialias
        )
        return y.round().byte() if bytes_on_gpu else y

    def jax(x):
        y = lib.jax.image.resize(x, size + x.shape[2:], "linear", antialias)
        return y.round().astype(x.dtype) if colour else y

    def numpy(x):
        factors = np.divide(size + x.shape[2:], x.shape)
        return ndimage(lib).zoom(x, tuple(factors), order=1, mode="nearest", grid_mode=True)

    plain = {} if antialias else {"opencv": lambda x: lib.cv2.resize(x, size[::-1]), "numpy": numpy}
    return lib.work(
        picture(lib, height, width, colour),
        accy=lambda x: lib.xp.image.resize(x, size, axes=(0, 1), antialias=antialias),
        torch=on_planes(torch, colour),
        jax=jax,
        **plain,
    )


def stencil(lib, height, width, taps):
    def torch(x, weights):
        padded = lib.functional.pad(x[None, None], (taps // 2,) * 4, mode="replicate")
        return lib.functional.conv2d(padded, weights[None, None])[0, 0]

    return lib.work(
        lib.normal(height, width),
        lib.normal(taps, taps),
        accy=lambda x, weights: lib.xp.stencil(x, weights, mode="edge"),
        opencv=lambda x, weights: lib.cv2.filter2D(x, -1, weights, borderType=lib.cv2.BORDER_REPLICATE),
        numpy=lambda x, weights: ndimage(lib).correlate(x, weights, mode="nearest"),
        torch=torch,
        jax=lambda x, weights: shifted_sum(lib.xp, x, weights),
        flops=2 * height * width * taps**2,
    )


def register(name, fields, make, **settings):
    def variant(lib, height, width):
        return make(lib, height, width, **settings)

    case(name, **fields)(variant)


register("blur", IMAGES, blur, sigma=2, colour=False)
register("wide_blur", IMAGES, blur, sigma=5, colour=False)
register("blur_bytes", BYTES, blur, sigma=1, colour=True)
register("enlarge", RESIZED, resize, scale=1.5, colour=False)
register("shrink", RESIZED, resize, scale=0.3, colour=False)
register("halve", RESIZED, resize, scale=0.5, colour=False)
register("enlarge_bytes", RESIZED | BYTES, resize, scale=1.5, colour=True)
register("shrink_bytes_antialiased", RESIZED | BYTES, resize, scale=0.3, colour=True, antialias=True)
register("stencil_3x3", IMAGES, stencil, taps=3)
register("stencil_9x9", IMAGES, stencil, taps=9)
