"""The building blocks of neural networks. Half inputs are computed in float32 and rounded once."""

from accy import tanh
from accy.nn.activations import (
    dropout,
    elu,
    geglu,
    gelu,
    leaky_relu,
    log_sigmoid,
    reglu,
    relu,
    sigmoid,
    silu,
    softplus,
    swiglu,
)
from accy.nn.attending import attention
from accy.nn.labels import cross_entropy, embedding, one_hot
from accy.nn.norms import batch_norm, layer_norm, rms_norm
from accy.nn.pooling import avg_pool, max_pool
from accy.nn.probabilities import log_softmax, logsumexp, softmax
from accy.nn.windows import conv

__all__ = [
    "attention",
    "avg_pool",
    "batch_norm",
    "conv",
    "cross_entropy",
    "dropout",
    "elu",
    "embedding",
    "geglu",
    "gelu",
    "layer_norm",
    "leaky_relu",
    "log_sigmoid",
    "log_softmax",
    "logsumexp",
    "max_pool",
    "one_hot",
    "reglu",
    "relu",
    "rms_norm",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
    "swiglu",
    "tanh",
]
