"""Generates text with GPT-2 and a key-value cache.

    pip install 'accy[gpt2]'
    python examples/gpt2.py "The meaning of life is" --tokens 40 --device cuda

Each new token is one call of one compiled function. The cache is donated, so it is updated in place, and
the token and its position stay on the device until the end.
"""

import functools
import json
import time
from collections.abc import Iterator
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from safetensors.numpy import load_file

import accy
from accy import nn


@dataclass(frozen=True)
class Config:
    """The fields of a model's config.json that matter here, with distilgpt2's values."""

    n_layer: int = 6
    n_head: int = 12
    n_embd: int = 768
    n_positions: int = 1024
    layer_norm_epsilon: float = 1e-5


def find_model(name: str) -> Path:
    """The folder `name`, or else the model of that name on the Hugging Face hub."""
    if Path(name).is_dir():
        return Path(name)
    from huggingface_hub import snapshot_download

    return Path(
        snapshot_download(name, allow_patterns=["config.json", "model.safetensors", "tokenizer.json"])
    )


def load(folder: Path, device: str) -> tuple[Config, dict[str, accy.Array]]:
    stored = json.loads((folder / "config.json").read_text())
    if (stored.get("model_type"), stored.get("activation_function")) != ("gpt2", "gelu_new"):
        raise ValueError(f"{folder} does not hold a GPT-2 model with the gelu_new activation")
    weights = {
        name.removeprefix("transformer."): accy.asarray(value, device=device)
        for name, value in load_file(folder / "model.safetensors").items()
        if not name.endswith((".attn.bias", ".attn.masked_bias"))  # Causal masks, saved by old versions.
    }
    return Config(**{field.name: stored[field.name] for field in fields(Config)}), weights


def empty_cache(config: Config, batch: int, length: int, like: accy.Array):
    """For each layer, room for the keys and values of `length` tokens."""
    shape = (batch, config.n_head, length, config.n_embd // config.n_head)
    zeros = functools.partial(accy.zeros, shape, dtype=like.dtype, device=like.device)
    return [(zeros(), zeros()) for _ in range(config.n_layer)]


def forward(config: Config, weights, cache, tokens, position):
    """The logits after each of `tokens`, which start at `position`, and the cache with them added."""

    def linear(x, name):
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def norm(x, name):
        return nn.layer_norm(
            x, weights[f"{name}.weight"], weights[f"{name}.bias"], eps=config.layer_norm_epsilon
        )

    places = position + accy.arange(tokens.shape[1])
    x = nn.embedding(weights["wte.weight"], tokens) + nn.embedding(weights["wpe.weight"], places)
    updated = []
    for layer, (keys, values) in enumerate(cache):
        h = f"h.{layer}"
        qkv = linear(norm(x, f"{h}.ln_1"), f"{h}.attn.c_attn")
        q, k, v = qkv.reshape(*tokens.shape, 3, config.n_head, -1).transpose(2, 0, 3, 1, 4)
        keys = accy.dynamic_update_slice(keys, k, (0, 0, position, 0))
        values = accy.dynamic_update_slice(values, v, (0, 0, position, 0))
        updated.append((keys, values))
        seen = nn.attention(q, keys, values, causal=True, query_offset=position)
        x = x + linear(seen.transpose(0, 2, 1, 3).reshape(x.shape), f"{h}.attn.c_proj")
        hidden = nn.gelu(linear(norm(x, f"{h}.ln_2"), f"{h}.mlp.c_fc"), approximate=True)
        x = x + linear(hidden, f"{h}.mlp.c_proj")
    return norm(x, "ln_f") @ weights.get("lm_head.weight", weights["wte.weight"]).T, updated


@functools.partial(accy.jit, static_argnums=0, donate_argnums=2)
def advance(config: Config, weights, cache, tokens, position):
    """The cache with `tokens` added, the likeliest next token, and its position."""
    logits, cache = forward(config, weights, cache, tokens, position)
    return cache, accy.argmax(logits[:, -1:], axis=-1), position + tokens.shape[1]


def generate(config: Config, weights, prompt: list[int], count: int) -> Iterator[accy.Array]:
    """The `count` tokens that greedy decoding puts after `prompt`, each of shape (1, 1) on the device."""
    table = weights["wte.weight"]
    cache = empty_cache(config, 1, len(prompt) + count, like=table)
    tokens, position = (accy.asarray(np.array(x), device=table.device) for x in ([prompt], 0))
    for _ in range(count):
        cache, tokens, position = advance(config, weights, cache, tokens, position)
        yield tokens


def main(
    prompt: Annotated[str, typer.Argument()] = "The meaning of life is",
    model: Annotated[str, typer.Option(help="A name on the hub, or a folder.")] = "distilbert/distilgpt2",
    tokens: Annotated[int, typer.Option(min=1, help="How many tokens to add.")] = 40,
    device: Annotated[str, typer.Option(help="Such as cpu or cuda.")] = "cpu",
) -> None:
    """Continues PROMPT with the likeliest token, again and again."""
    from tokenizers import Tokenizer

    folder = find_model(model)
    tokenizer = Tokenizer.from_str((folder / "tokenizer.json").read_text("utf-8"))
    config, weights = load(folder, device)
    ids = tokenizer.encode(prompt or "<|endoftext|>").ids
    if len(ids) + tokens > config.n_positions:
        raise typer.BadParameter(f"{len(ids)} + {tokens} tokens exceed the model's {config.n_positions}")

    accy.block_until_ready(list(generate(config, weights, ids, tokens)))  # Compiles, outside the timing.
    start = time.perf_counter()
    new = accy.block_until_ready(list(generate(config, weights, ids, tokens)))
    seconds = time.perf_counter() - start
    print(tokenizer.decode(ids + [token.item() for token in new]))
    typer.echo(f"{tokens / seconds:.0f} tokens/s on {device}, reading the prompt included", err=True)


if __name__ == "__main__":
    typer.run(main)
