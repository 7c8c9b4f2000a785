"""Exported programs in wasmtime, beside native code on one thread: `python -m benchmarks.wasm`."""

import functools
import json
import os
import timeit

import numpy as np
import wasmtime

import accy
from accy.base.records import read_extent
from accy.cli.export import to_wasm

PAGE = 2**16


def custom_sections(content: bytes) -> dict[str, bytes]:
    def number() -> int:
        nonlocal at
        at += 1
        return content[at - 1] if content[at - 1] < 128 else content[at - 1] - 128 + 128 * number()

    found, at = {}, 8
    while at < len(content):
        kind, size = number(), number()
        end = at + size
        if kind == 0:
            name = number()
            found[content[at : at + name].decode()] = content[at + name : end]
        at = end
    return found


class Host:
    """What docs/webassembly.md asks of a host, but for the checks on its inputs."""

    def __init__(self, content: bytes) -> None:
        sections, self.store = custom_sections(content), wasmtime.Store()
        self.layout, constants = json.loads(sections["accy.layout"]), sections["accy.constants"]
        store, stack = self.store, self.layout["stack"]
        self.memory = wasmtime.Memory(
            store, wasmtime.MemoryType(wasmtime.Limits((stack + len(constants)) // PAGE + 1, None))
        )
        self.memory.write(store, constants, stack)
        imports = {
            "__linear_memory": self.memory,
            "__stack_pointer": wasmtime.Global(
                store, wasmtime.GlobalType(wasmtime.ValType.i32(), True), stack
            ),
        }
        module = wasmtime.Module(store.engine, content)
        self.entry = wasmtime.Instance(store, module, [imports[x.name] for x in module.imports]).exports(
            store
        )["run"]

    def write(self, *arrays: np.ndarray) -> None:
        inputs = list(zip(self.layout["inputs"], arrays, strict=True))
        self.lengths = {
            e: n for y, x in inputs for e, n in zip(y["shape"], np.shape(x), strict=True) if type(e) is str
        }
        self.memory.grow(
            self.store, max(0, self.value(self.layout["end"]) // PAGE + 1 - self.memory.size(self.store))
        )
        for described, x in inputs:
            self.view(described)[...] = x

    def run(self) -> None:
        if status := self.entry(self.store, *map(self.value, self.layout["symbols"])):
            raise IndexError(self.layout["errors"][status - 1])

    def __call__(self, *arrays: np.ndarray) -> list[np.ndarray]:
        self.write(*arrays)
        self.run()
        return [self.view(described).copy() for described in self.layout["outputs"]]

    def value(self, extent: object) -> int:
        return read_extent(extent, self.lengths)

    def view(self, described: dict) -> np.ndarray:
        shape, whole = [*map(self.value, described["shape"])], self.memory.get_buffer_ptr(self.store)
        return np.ndarray(shape, described["dtype"], whole, self.value(described["at"]))


def chain(x):
    return accy.tanh(x * 1.5 + 0.25) * x - accy.maximum(x, 0.5)


def arithmetic(x):
    return (x * 1.5 + 0.25) * x - x / 3


def product(x):
    return x @ x


CASES = [
    (product, (128, 128)),
    (product, (768, 768)),
    *((f, (n,)) for f in (chain, arithmetic) for n in (2**16, 2**24)),
]


def main() -> None:
    os.environ["ACCY_NUM_THREADS"] = "1"
    for function, shape in CASES:
        x = accy.asarray(np.random.default_rng(0).standard_normal(shape, np.float32))
        host, native = Host(to_wasm(accy.trace(function, x))), accy.jit(function)
        np.testing.assert_allclose(host(x)[0], native(x), rtol=1e-3, atol=1e-3)
        ours, theirs = (
            min(timeit.repeat(call, number=3, repeat=7)) / 3
            for call in (host.run, functools.partial(native, x))
        )
        print(f"{function.__name__} {shape}: {ours * 1e6:.0f} µs, {theirs / ours:.0%} of native speed")


if __name__ == "__main__":
    main()
