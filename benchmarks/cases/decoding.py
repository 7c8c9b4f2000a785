"""One token of greedy decoding, with random weights in distilgpt2's shape.

Every library updates a static key-value cache in place. The token is always the last that the cache has
room for, so that all of them attend to the same keys.
"""

import math

import numpy as np

from benchmarks.case import Work, case
from benchmarks.cases.dense import EPS, normalize
from benchmarks.cases.training import COMPILED

LAYERS, HEADS, WIDTH, VOCABULARY = 6, 12, 768, 50257
HEAD_SIZE = WIDTH // HEADS


def random_weights(lib, context):
    weights = {
        "wte.weight": lib.normal(VOCABULARY, WIDTH, scale=0.02),
        "wpe.weight": lib.normal(context, WIDTH),
    }
    linears = {"attn.c_attn": (1, 3), "attn.c_proj": (1, 1), "mlp.c_fc": (1, 4), "mlp.c_proj": (4, 1)}
    for layer in range(LAYERS):
        for name, (rows, columns) in linears.items():
            weights[f"h.{layer}.{name}.weight"] = lib.normal(rows * WIDTH, columns * WIDTH, scale=0.02)
            weights[f"h.{layer}.{name}.bias"] = lib.normal(columns * WIDTH, scale=0.02)
    for name in ["ln_f", *(f"h.{layer}.ln_{i}" for layer in range(LAYERS) for i in (1, 2))]:
        weights[f"{name}.weight"], weights[f"{name}.bias"] = lib.normal(WIDTH), lib.normal(WIDTH, scale=0.02)
    return weights


def numpy_layers(lib, context):
    xp, at = lib.xp, context - 1

    def attend(q, k, v, keys, values, position):
        keys[:, :, at : at + 1], values[:, :, at : at + 1] = k, v
        scores = q @ keys[:, :, : at + 1].swapaxes(-1, -2) * HEAD_SIZE**-0.5
        return lib.special.softmax(scores, axis=-1) @ values[:, :, : at + 1], keys, values

    def gelu(x):
        return 0.5 * x * (1 + xp.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))

    return lambda x, w, b: x @ w + b, lambda x, w, b: normalize(xp, x, w, b), gelu, attend


def torch_layers(lib, context):
    torch, functional = lib.xp, lib.functional
    places = lib.array(np.arange(context)[None])

    def attend(q, k, v, keys, values, position):
        keys.index_copy_(2, position, k)
        values.index_copy_(2, position, v)
        return functional.scaled_dot_product_attention(q, keys, values, places <= position), keys, values

    return (
        lambda x, w, b: torch.addmm(b, x, w),
        lambda x, w, b: functional.layer_norm(x, w.shape, w, b),
        lambda x: functional.gelu(x, approximate="tanh"),
        attend,
    )


def jax_layers(lib, context):
    xp, nn, update = lib.xp, lib.nn, lib.jax.lax.dynamic_update_slice_in_dim

    def attend(q, k, v, keys, values, position):
        keys, values = update(keys, k, position[0], 2), update(values, v, position[0], 2)
        scores = xp.where(xp.arange(context) <= position, q @ keys.mT * HEAD_SIZE**-0.5, -xp.inf)
        return nn.softmax(scores) @ values, keys, values

    return lambda x, w, b: x @ w + b, lambda x, w, b: nn.standardize(x, epsilon=EPS) * w + b, nn.gelu, attend


def peer_step(linear, norm, gelu, attend):
    def step(state, weights, position):
        def apply(layer, name, x):
            return layer(x, weights[f"{name}.weight"], weights[f"{name}.bias"])

        cache, tokens = state
        x = weights["wte.weight"][tokens] + weights["wpe.weight"][position]
        updated = []
        for layer, (keys, values) in enumerate(cache):
            h = f"h.{layer}"
            qkv = apply(linear, f"{h}.attn.c_attn", apply(norm, f"{h}.ln_1", x)).reshape(
                -1, 3, HEADS, 1, HEAD_SIZE
            )
            seen, keys, values = attend(qkv[:, 0], qkv[:, 1], qkv[:, 2], keys, values, position)
            updated.append((keys, values))
            x = x + apply(linear, f"{h}.attn.c_proj", seen.reshape(x.shape))
            hidden = gelu(apply(linear, f"{h}.mlp.c_fc", apply(norm, f"{h}.ln_2", x)))
            x = x + apply(linear, f"{h}.mlp.c_proj", hidden)
        logits = apply(norm, "ln_f", x) @ weights["wte.weight"].T
        return (updated, logits.argmax(-1)), logits

    return step


def in_place(step):
    """PyTorch's form of a step, whose state stays at fixed addresses, as CUDA graphs need."""

    def torch_step(state, weights, position):
        (_, tokens), logits = step(state, weights, position)
        state[1].copy_(tokens)
        return state, logits

    return torch_step


def accy_step(state, weights, position):
    from examples import gpt2

    cache, tokens = state
    logits, cache = gpt2.forward(gpt2.Config(), weights, cache, tokens[:, None], position[0])
    return (cache, logits[:, 0].argmax(-1)), logits[:, 0]


@case(small=(1, 128), large=(8, 512), large_on_gpu=(16, 1024), **COMPILED)
def gpt2_decoding(lib, batch, context):
    match lib.family:
        case "accy":
            step = accy_step
        case "numpy":
            step = peer_step(*numpy_layers(lib, context))
        case "torch":
            step = in_place(peer_step(*torch_layers(lib, context)))
        case "jax":
            step = peer_step(*jax_layers(lib, context))
        case _:
            return None
    weights = random_weights(lib, context)
    cache = [tuple(lib.normal(batch, HEADS, context, HEAD_SIZE) for _ in "kv") for _ in range(LAYERS)]
    state = cache, lib.integers(VOCABULARY, batch)
    numbers = WIDTH * (LAYERS * 12 * WIDTH + VOCABULARY), 2 * LAYERS * batch * context * WIDTH
    call = lib.carrying(step, state, weights, lib.array(np.array([context - 1])))
    return Work(call, reads=4 * sum(numbers), flops=2 * (batch * numbers[0] + numbers[1]))
