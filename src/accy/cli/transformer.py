"""The character transformer that `accy demo` trains, written as any user of accy would write it."""

from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

import accy
from accy import Array, nn

Weights: TypeAlias = dict[str, Any]

HEAD_SIZE = 32


@dataclass(frozen=True)
class Config:
    batch: int = 16
    context: int = 64
    width: int = 128
    layers: int = 2


def initial_weights(config: Config, vocabulary: int, rng: np.random.Generator) -> Weights:
    """Weights on the host. Each matrix keeps its input's scale, less a factor that steadies early steps."""
    width = config.width

    def matrix(rows: int, columns: int, scale: float | None = None) -> np.ndarray:
        return rng.normal(0, scale or 0.5 * rows**-0.5, (rows, columns)).astype(np.float32)

    def block() -> Weights:
        return {
            "attention_norm": np.ones(width, np.float32),
            "qkv": matrix(width, 3 * width),
            "mix": matrix(width, width),
            "mlp_norm": np.ones(width, np.float32),
            "up": matrix(width, 4 * width),
            "down": matrix(4 * width, width),
        }

    return {
        "characters": matrix(vocabulary, width, 0.1),
        "positions": matrix(config.context, width, 0.1),
        "blocks": [block() for _ in range(config.layers)],
        "norm": np.ones(width, np.float32),
        "head": matrix(width, vocabulary),
    }


def logits(weights: Weights, text: Array) -> Array:
    """For each place in `text`, of shape (batch, context), the scores of the character that comes next."""
    x = nn.embedding(weights["characters"], text) + weights["positions"]
    for block in weights["blocks"]:
        qkv = nn.rms_norm(x, block["attention_norm"]) @ block["qkv"]
        q, k, v = qkv.reshape(*text.shape, 3, -1, HEAD_SIZE).transpose(2, 0, 3, 1, 4)
        x = x + nn.attention(q, k, v, causal=True).transpose(0, 2, 1, 3).reshape(x.shape) @ block["mix"]
        x = x + nn.gelu(nn.rms_norm(x, block["mlp_norm"]) @ block["up"]) @ block["down"]
    return nn.rms_norm(x, weights["norm"]) @ weights["head"]


def loss(weights: Weights, text: Array) -> Array:
    return nn.cross_entropy(logits(weights, text[:, :-1]), text[:, 1:], reduction="mean")


def train_step(
    optimizer: accy.optim.Optimizer, state: tuple[Weights, Any], text: Array
) -> tuple[tuple[Weights, Any], Array]:
    """The next weights and optimiser state, and the loss on `text`, of shape (batch, context + 1)."""
    weights, moments = state
    value, gradients = accy.value_and_grad(loss)(weights, text)
    return optimizer.step(gradients, moments, weights), value


def sample(weights: Weights, prompt: Array, keys: Array, temperature: float) -> Array:
    """One new character for each key, following a `prompt` that fills the context."""

    def extend(window: Array, key: Array) -> tuple[Array, Array]:
        character = accy.random.categorical(key, logits(weights, window[None])[0, -1] / temperature)
        return accy.concat([window[1:], character[None]]), character

    return accy.scan(extend, prompt, keys)[1]
