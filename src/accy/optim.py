"""Optimisers over pytrees. State, and a master copy of each half parameter, is at least float32."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import accy
from accy import Array, tree
from accy.base import dtypes
from accy.base.errors import DTypeError, ShapeError

Tree: TypeAlias = Any
Slots: TypeAlias = dict[str, Array]
Rate: TypeAlias = float | Array | Callable[[Array], Array | float]
"""A learning rate, or a function from the number of steps taken so far to one."""


@dataclass(frozen=True)
class Optimizer:
    init: Callable[[Tree], Tree]
    """`init(params)` gives the first state."""
    step: Callable[[Tree, Tree, Tree], tuple[Tree, Tree]]
    """`step(grads, state, params)` gives the next `(params, state)`."""


def _optimizer(
    lr: Rate,
    moments: tuple[str, ...],
    direction: Callable[[Array, Array, Slots, Array, bool], tuple[Array, Slots]],
    mask: Tree,
) -> Optimizer:
    """`direction(weight, gradient, slots, steps, decays)` gives the way to descend and the new `moments`."""

    def first_slots(x: Array) -> Slots:
        if x.dtype not in dtypes.FLOATS:
            raise DTypeError(f"only floats can be optimised, but a parameter is {x._form}")
        wide = x.astype(dtypes.widened(x.dtype))
        master = {"master": wide} if x.dtype in dtypes.HALVES else {}
        return {name: accy.zeros_like(wide) for name in moments} | master

    def init(params: Tree) -> Tree:
        return {"steps": accy.zeros((), dtype=dtypes.int64), "slots": tree.map(first_slots, params)}

    def step(grads: Tree, state: Tree, params: Tree) -> tuple[Tree, Tree]:
        rate, steps = lr(state["steps"]) if callable(lr) else lr, state["steps"] + 1

        def update(x: Array, gradient: Array, slots: Slots, decays: bool) -> tuple[Array, Slots]:
            if gradient.shape != x.shape and not x.names:
                raise ShapeError(f"the parameter {x._form} got the gradient {gradient._form}")
            weight = slots.get("master", x)
            way, updated = direction(weight, gradient.astype(weight.dtype), slots, steps, decays)
            weight = (weight - rate * way).astype(weight.dtype)
            return weight.astype(x.dtype), updated | ({"master": weight} if "master" in slots else {})

        decays = mask(params) if callable(mask) else mask
        decays = tree.map(lambda _: True, params) if decays is None else decays
        pairs = tree.map(update, params, grads, state["slots"], decays)
        new, slots = (tree.map(lambda _, pair, at=at: pair[at], params, pairs) for at in (0, 1))
        return new, {"steps": steps, "slots": slots}

    return Optimizer(accy.jit(init), accy.jit(step))


def sgd(
    lr: Rate, momentum: float = 0.0, nesterov: bool = False, weight_decay: float = 0.0, mask: Tree = None
) -> Optimizer:
    """Gradient descent, with PyTorch's form of momentum. `mask` is as for `adamw`."""

    def direction(
        weight: Array, gradient: Array, slots: Slots, _: Array, decays: bool
    ) -> tuple[Array, Slots]:
        if weight_decay and decays:
            gradient += weight_decay * weight
        if not momentum:
            return gradient, {}
        velocity = momentum * slots["velocity"] + gradient
        return gradient + momentum * velocity if nesterov else velocity, {"velocity": velocity}

    return _optimizer(lr, ("velocity",) if momentum else (), direction, mask)


def adamw(
    lr: Rate,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    weight_decay: float = 0.01,
    mask: Tree = None,
) -> Optimizer:
    """Adam with decoupled weight decay.

    `mask` says which parameters decay: a tree of bools like the parameters, or a function that gives one.
    """
    if not (0 <= b1 < 1 and 0 <= b2 < 1):
        raise ValueError(f"adamw's b1 and b2 must lie in [0, 1), but got {b1} and {b2}")

    def direction(
        weight: Array, gradient: Array, slots: Slots, steps: Array, decays: bool
    ) -> tuple[Array, Slots]:
        def unbiased(moment: Array, b: float) -> Array:
            return moment * (-1 / accy.expm1(steps.astype(moment.dtype) * math.log(b))) if b else moment

        mean = b1 * slots["mean"] + (1 - b1) * gradient
        square = b2 * slots["square"] + (1 - b2) * gradient * gradient
        way = unbiased(mean, b1) / (accy.sqrt(unbiased(square, b2)) + eps)
        if weight_decay and decays:
            way += weight_decay * weight
        return way, {"mean": mean, "square": square}

    return _optimizer(lr, ("mean", "square"), direction, mask)


@accy.jit
def global_norm(grads: Tree) -> Array:
    """The Euclidean norm of all the leaves together, in at least float32."""
    return accy.sqrt(
        sum(accy.sum(accy.square(x.astype(dtypes.widened(x.dtype)))) for x in tree.leaves(grads))
    )


@accy.jit
def clip_by_global_norm(grads: Tree, max_norm: float) -> Tree:
    """`grads`, scaled down if need be so that their `global_norm` is at most `max_norm`."""
    norm = global_norm(grads)
    scale = accy.where(norm <= max_norm, 1, max_norm / norm)
    return tree.map(lambda x: (x * scale).astype(x.dtype), grads)


def warmup_cosine(
    peak: float, warmup_steps: int, total_steps: int, end: float = 0.0
) -> Callable[[Any], Array]:
    """A rate that rises in a line from 0 to `peak`, then falls as a cosine to `end` at `total_steps`."""
    if not 0 <= warmup_steps <= total_steps:
        raise ValueError(
            f"warmup_steps must lie in [0, total_steps], but got {warmup_steps} of {total_steps}"
        )

    @accy.jit
    def rate(step: Array) -> Array:
        progress = accy.clip((step - warmup_steps) / max(total_steps - warmup_steps, 1), 0, 1)
        falling = end + (peak - end) * (0.5 + 0.5 * accy.cos(math.pi * progress))
        return accy.where(step < warmup_steps, peak * step / max(warmup_steps, 1), falling)

    return rate
