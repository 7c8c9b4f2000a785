"""Convolutions, pooling and ResNet-50. In the whole network the peers keep their channels last."""

import functools

import numpy as np

from benchmarks.case import case

IMAGES = {"small": (1, 32, 14), "large": (8, 128, 56), "large_on_gpu": (64, 128, 56), "answer": "torch"}
NETWORK = {"small": (1,), "large": (8,), "large_on_gpu": (64,), "answer": "torch"}


class Layers:
    """One library's layers."""

    def __init__(self, lib, channels_last=False):
        self.lib, self.family, self.last = lib, lib.family, channels_last and lib.family != "accy"
        self.axes = (1, 2) if self.last and self.family == "jax" else (2, 3)

    def normal(self, *shape, scale=1.0):
        """Images or filters, of a shape in PyTorch's order."""
        host = scale * self.lib.rng.standard_normal(shape, np.float32)
        x = self.lib.array(np.moveaxis(host, 1, -1).copy() if self.last else host)
        return x.permute(0, 3, 1, 2) if self.last and self.family == "torch" else x

    def weights(self, outputs, inputs, size):
        filters = self.normal(outputs, inputs, size, size, scale=(inputs * size**2) ** -0.5)
        return filters, self.lib.normal(outputs, scale=0.1)

    def conv(self, x, w, bias, stride=1, groups=1):
        lib, padding = self.lib, w.shape[2] // 2
        if self.family != "jax":
            conv = lib.nn.conv if self.family == "accy" else lib.functional.conv2d
            return conv(x, w, bias, stride=stride, padding=padding, groups=groups)
        layouts = ("NHWC", "OHWI", "NHWC") if self.last else ("NCHW", "OIHW", "NCHW")
        options = {"dimension_numbers": layouts, "feature_group_count": groups}
        y = lib.jax.lax.conv_general_dilated(x, w, (stride, stride), [(padding, padding)] * 2, **options)
        return y + (bias if self.last else bias[:, None, None])

    def relu(self, x):
        return x.relu_() if self.family == "torch" else self.lib.nn.relu(x)

    def max_pool(self, x):
        if self.family != "jax":
            return (self.lib.nn.max_pool if self.family == "accy" else self.lib.functional.max_pool2d)(
                x, 3, 2, 1
            )
        lax, sliding = (
            self.lib.jax.lax,
            ((3, 2, (1, 1)) if axis in self.axes else (1, 1, (0, 0)) for axis in range(4)),
        )
        return lax.reduce_window(x, -np.inf, lax.max, *zip(*sliding, strict=True))

    def work(self, function, *arrays, flops=0):
        return self.lib.work(*arrays, accy=function, torch=function, jax=function, flops=flops)


@case("conv_bfloat16", dtype="bfloat16", **IMAGES)
@case(**IMAGES)
def conv(lib, batch, channels, side):
    layers = Layers(lib)
    arrays = layers.normal(batch, channels, side, side), *layers.weights(channels, channels, 3)
    flops = 2 * batch * (3 * channels * side) ** 2
    return layers.work(lambda *arrays: layers.relu(layers.conv(*arrays)), *arrays, flops=flops)


def gradients(lib, batch, channels, side, stride=1, groups=1):
    layers, places = Layers(lib), -(-side // stride)
    forward = functools.partial(layers.conv, stride=stride, groups=groups)

    def torch(change, x, w, bias):
        settings = bias.shape, (stride, stride), (1, 1), (1, 1), False, (0, 0), groups, (True, True, True)
        return lib.xp.ops.aten.convolution_backward(change, x, w, *settings)

    return lib.work(
        layers.normal(batch, channels, places, places),
        layers.normal(batch, channels, side, side),
        *layers.weights(channels, channels // groups, 3),
        accy=lambda change, *arrays: lib.xp.vjp(forward, *arrays)[1](change),
        jax=lambda change, *arrays: lib.jax.vjp(forward, *arrays)[1](change),
        torch=torch,
        flops=4 * batch * (3 * channels * places) ** 2 // groups,
    )


@case(**IMAGES)
def conv_gradient(lib, batch, channels, side):
    return gradients(lib, batch, channels, side)


@case(**IMAGES)
def strided_conv_gradient(lib, batch, channels, side):
    return gradients(lib, batch, channels, side, stride=2)


@case(**IMAGES)
def depthwise_conv_gradient(lib, batch, channels, side):
    return gradients(lib, batch, channels, side, groups=channels)


@case(**IMAGES)
def depthwise_conv(lib, batch, channels, side):
    layers = Layers(lib)
    arrays = layers.normal(batch, channels, side, side), *layers.weights(channels, 1, 3)
    return layers.work(lambda *arrays: layers.conv(*arrays, groups=channels), *arrays)


@case(**IMAGES)
def max_pool(lib, batch, channels, side):
    layers = Layers(lib)
    return layers.work(layers.max_pool, layers.normal(batch, channels, side, side))


@case(**IMAGES)
def batch_norm(lib, batch, channels, side):
    """With the batch's own statistics, as in training."""

    def jax(x, weight, bias):
        return lib.nn.standardize(x, (0, 2, 3)) * weight[:, None, None] + bias[:, None, None]

    return lib.work(
        lib.normal(batch, channels, side, side),
        lib.normal(channels),
        lib.normal(channels),
        accy=lambda *arrays: lib.nn.batch_norm(*arrays)[0],
        torch=lambda x, weight, bias: lib.functional.batch_norm(x, None, None, weight, bias, training=True),
        jax=jax,
    )


@case("resnet50_bfloat16", dtype="bfloat16", **NETWORK)
@case(**NETWORK)
def resnet50(lib, batch):
    """With random weights, and the batch norms folded into them, as for serving."""
    if lib.family not in ("accy", "torch", "jax"):
        return None
    layers, blocks, inputs = Layers(lib, channels_last=True), [], 64
    for width, depth in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for _ in range(depth):
            shapes = [(width, inputs, 1), (width, width, 3), (4 * width, width, 1)]
            shapes += [(4 * width, inputs, 1)] * (inputs != 4 * width)
            blocks.append([layers.weights(*shape) for shape in shapes])
            inputs = 4 * width

    def network(x, stem, blocks, classes, bias):
        x = layers.max_pool(layers.relu(layers.conv(x, *stem, stride=2)))
        for number, (first, second, third, *shortcut) in enumerate(blocks):
            stride = 2 if shortcut and number > 0 else 1
            y = layers.relu(layers.conv(layers.relu(layers.conv(x, *first)), *second, stride=stride))
            y = layers.conv(y, *third)
            y += layers.conv(x, *shortcut[0], stride=stride) if shortcut else x
            x = layers.relu(y)
        return x.mean(axis=layers.axes) @ classes.T + bias

    stem, head = layers.weights(64, 3, 7), (lib.normal(1000, inputs, scale=inputs**-0.5), lib.normal(1000))
    return layers.work(
        network, layers.normal(batch, 3, 224, 224), stem, blocks, *head, flops=batch * 8_178_000_000
    )
