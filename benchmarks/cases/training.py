"""One step of `accy demo`: loss, gradient and AdamW for a small transformer."""

import functools

import optree

from benchmarks.case import Work, case

VOCABULARY = 96
RATE, B1, B2, EPS, DECAY = 1e-3, 0.9, 0.95, 1e-8, 0.01
NORM_EPS = 1e-6

COMPILED = {"libraries_on_gpu": ("accy", "torch.graphs", "jax")}
"""On a GPU, a peer that launches a model's kernels one by one is never the fastest."""


def torch_loss(torch, head_size, weights, text):
    functional = torch.nn.functional

    def norm(x, weight):
        return functional.rms_norm(x, weight.shape, weight, NORM_EPS)

    x = functional.embedding(text[:, :-1], weights["characters"]) + weights["positions"]
    for block in weights["blocks"]:
        qkv = norm(x, block["attention_norm"]) @ block["qkv"]
        q, k, v = qkv.view(*x.shape[:2], 3, -1, head_size).permute(2, 0, 3, 1, 4)
        seen = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + seen.transpose(1, 2).reshape(x.shape) @ block["mix"]
        x = x + functional.gelu(norm(x, block["mlp_norm"]) @ block["up"]) @ block["down"]
    logits = norm(x, weights["norm"]) @ weights["head"]
    return functional.cross_entropy(logits.flatten(0, 1), text[:, 1:].flatten())


def torch_training(lib, loss, weights, *batch):
    parameters = [x.requires_grad_() for x in optree.tree_leaves(weights)]
    optimizer = lib.xp.optim.AdamW(parameters, RATE, (B1, B2), EPS, DECAY, fused=True)
    loss = lib.jit(loss)

    def step():
        optimizer.zero_grad()
        value = loss(weights, *batch)
        value.backward()
        optimizer.step()
        return value.detach()

    return step


def jax_step(lib, head_size, weights, text):
    jax, xp, nn = lib.jax, lib.xp, lib.nn

    def norm(x, weight):
        return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + NORM_EPS) * weight

    def loss(weights, text):
        x = weights["characters"][text[:, :-1]] + weights["positions"]
        for block in weights["blocks"]:
            qkv = norm(x, block["attention_norm"]) @ block["qkv"]
            q, k, v = xp.unstack(qkv.reshape(*x.shape[:2], 3, -1, head_size), axis=2)
            x = x + nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape) @ block["mix"]
            x = x + nn.gelu(norm(x, block["mlp_norm"]) @ block["up"], approximate=False) @ block["down"]
        logits = norm(x, weights["norm"]) @ weights["head"]
        return (nn.logsumexp(logits, -1) - xp.take_along_axis(logits, text[:, 1:, None], -1)[..., 0]).mean()

    return jax_training(lib, loss, weights, text)


def jax_training(lib, loss, weights, *batch):
    jax, xp = lib.jax, lib.xp

    def step(state, *batch):
        weights, means, squares, count = state
        value, gradients = jax.value_and_grad(loss)(weights, *batch)
        means = jax.tree.map(lambda m, g: B1 * m + (1 - B1) * g, means, gradients)
        squares = jax.tree.map(lambda s, g: B2 * s + (1 - B2) * g * g, squares, gradients)

        def update(w, m, s):
            return w - RATE * (m / (1 - B1**count) / (xp.sqrt(s / (1 - B2**count)) + EPS) + DECAY * w)

        return (jax.tree.map(update, weights, means, squares), means, squares, count + 1), value

    moments = (jax.tree.map(xp.zeros_like, weights) for _ in range(2))
    return lib.carrying(step, (weights, *moments, xp.ones((), "float32")), *batch)


@case(small=(16, 64, 4, 2), large=(8, 256, 12, 4), large_on_gpu=(32, 256, 16, 4), answer="torch", **COMPILED)
def training_step(lib, batch, context, heads, layers):
    """The small size is the demo's own."""
    from accy.cli import transformer

    size = transformer.HEAD_SIZE
    config = transformer.Config(batch, context, heads * size, layers)
    weights = optree.tree_map(lib.array, transformer.initial_weights(config, VOCABULARY, lib.rng))
    text = lib.integers(VOCABULARY, batch, context + 1)
    match lib.family:
        case "accy":
            optimizer = lib.xp.optim.adamw(RATE, B1, B2, EPS, DECAY)
            step = functools.partial(transformer.train_step, optimizer)
            call = lib.carrying(step, (weights, optimizer.init(weights)), text)
        case "torch":
            call = torch_training(lib, functools.partial(torch_loss, lib.xp, size), weights, text)
        case "jax":
            call = jax_step(lib, size, weights, text)
        case _:
            return None
    products = config.width * (layers * (12 * config.width + context) + VOCABULARY)  # A token's, forward.
    return Work(call, flops=6 * batch * context * products)
