"""Trees of weights, shaped like those of real models."""

import jax
import jax.numpy as jnp
import numpy as np


def _dense(inputs, outputs):
    return {"kernel": (inputs, outputs), "bias": (outputs,)}


def _norm(width):
    return {"scale": (width,), "bias": (width,)}


def transformer(width=512, layers=8, vocabulary=8192):
    """29.6M parameters in 100 leaves."""
    block = {
        "norm_1": _norm(width),
        "qkv": _dense(width, 3 * width),
        "out": _dense(width, width),
        "norm_2": _norm(width),
        "up": _dense(width, 4 * width),
        "down": _dense(4 * width, width),
    }
    return {
        "embed": {"tokens": (vocabulary, width), "positions": (256, width)},
        "blocks": {str(layer): block for layer in range(layers)},
        "norm": _norm(width),
    }


def resnet():
    """ResNet-18: 11.7M parameters in 62 leaves."""

    def conv(side, inputs, outputs):
        return {"kernel": (side, side, inputs, outputs), **_norm(outputs)}

    tree, inputs = {"stem": conv(7, 3, 64), "head": _dense(512, 1000)}, 64
    for index, width in enumerate([64, 64, 128, 128, 256, 256, 512, 512]):
        block = {"first": conv(3, inputs, width), "second": conv(3, width, width)}
        shortcut = {"shortcut": conv(1, inputs, width)} if inputs != width else {}
        tree[f"block_{index}"], inputs = block | shortcut, width
    return tree


def small_leaves(count=1000):
    """0.5M parameters in 1000 leaves."""
    shapes = [(32, 32), (16, 64), (48, 24), (20, 40)]
    return {f"layer_{index}": _dense(*shapes[index % 4]) for index in range(count // 2)}


def mlp():
    """3,466 parameters in 6 leaves."""
    return {"first": _dense(64, 32), "second": _dense(32, 32), "head": _dense(32, 10)}


TREES = {"transformer": transformer, "resnet": resnet, "1000 leaves": small_leaves, "mlp": mlp}


def filled(shapes, seed, dtype="float32"):
    random = np.random.default_rng(seed)

    def draw(shape):
        return jnp.asarray((random.random(shape, np.float32) - 0.5) * 0.1, dtype)

    return jax.tree.map(draw, shapes, is_leaf=lambda node: isinstance(node, tuple))
