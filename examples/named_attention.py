"""Causal self-attention written with named axes: no transposes, and a wrong axis fails while tracing."""

import math

import accy

HEADS, SIZE, LENGTH, BATCH = 4, 16, 32, 8
WIDTH = HEADS * SIZE


def attention(weights, x):
    """`x` has the axes "time" and "embed" in any order, beside any others."""

    def project(name):
        return accy.contract(x, weights[name], "embed").split_axis("inner", head=HEADS, size=-1)

    queries, keys, values = project("query"), project("key").rename(time="past"), project("value")
    scores = accy.contract(queries, keys, "size") / math.sqrt(SIZE)
    visible = accy.arange(LENGTH).named("past") <= accy.arange(LENGTH).named("time")
    shares = accy.nn.softmax(accy.where(visible, scores, -math.inf), axis="past")
    mixed = accy.contract(shares, values.rename(time="past"), "past")
    return accy.contract(mixed.merge_axes(inner=("head", "size")), weights["output"], "inner")


def random_inputs():
    *keys, last = accy.random.split(accy.random.key(0), 5)
    weights = {
        name: accy.random.normal(key, {"embed": WIDTH, "inner": WIDTH}) / math.sqrt(WIDTH)
        for name, key in zip(("query", "key", "value", "output"), keys, strict=True)
    }
    return weights, accy.random.normal(last, {"batch": BATCH, "time": LENGTH, "embed": WIDTH})


def main():
    weights, x = random_inputs()
    y = accy.jit(attention)(weights, x)
    print("result:", dict(zip(y.names, y.shape, strict=True)))

    shuffled = accy.jit(attention)(weights, x.transpose("embed", "batch", "time"))
    print(f"with the axes in another order, it differs by {abs(y - shuffled).max():.1e}")

    gradients = accy.jit(accy.grad(lambda weights: accy.mean(attention(weights, x) ** 2)))(weights)
    print("gradient of the keys' weights:", gradients["key"].names)

    try:
        attention(weights, x.rename(embed="channel"))
    except accy.AccyError as error:
        print("a mistake:", error)


if __name__ == "__main__":
    main()
