import ctypes

import numpy as np
import pytest

pytest.importorskip("cuda.bindings", reason="needs the cuda extra")

import accy
from accy.backends.cuda import native

word = ctypes.c_uint64


@pytest.fixture
def seen(monkeypatch):
    """The calls that reach a stand-in for the driver."""
    calls = []

    def launch(config, function, parameters, extra):
        calls.append((config, function, [parameters[n][0] for n in range(3)], extra))
        return 7

    def function(*types):
        return ctypes.CFUNCTYPE(ctypes.c_int, *types)

    stand_ins = {
        "cuCtxPushCurrent": function(word)(lambda context: calls.append(context) or 0),
        "cuCtxPopCurrent": function(word)(lambda _: calls.append("popped") or 0),
        "cuLaunchKernelEx": function(word, word, ctypes.POINTER(ctypes.POINTER(word)), word)(launch),
        "cuGraphLaunch": function(word, word)(lambda *handles: calls.append(handles) or 0),
        "cuMemcpyHtoDAsync": function(word, ctypes.POINTER(word), word, word)(
            lambda to, words, size, _: calls.append((to, words[: size // 8])) or 0
        ),
    }
    monkeypatch.setattr(
        native, "_entry_point", lambda name: ctypes.cast(stand_ins[name], ctypes.c_void_p).value
    )
    return calls


def test_parameters_reach_the_driver_inside_the_context(seen):
    table = native.table(11, 22, 33, [(0, 2), (44, 0), (0, 1)])
    call = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)(native.launcher())
    assert call((word * 3)(ctypes.addressof(table), 55, 66)) == 7
    assert seen == [11, (22, 33, [66, 44, 55], 0), "popped"]


def test_a_graph_uploads_its_addresses_only_when_they_change(seen):
    replay = native.Replay(11, 22, 33, 44, 2)
    for addresses in ([5, 6], [5, 6], [5, 7]):
        replay(addresses)
    assert [x for x in seen if x not in (11, "popped")] == [
        (44, [5, 6]),
        (33, 22),
        (33, 22),
        (44, [5, 7]),
        (33, 22),
    ]


def test_a_warm_graph_on_cuda_follows_the_arena_and_raises_its_checks(card):
    def step(x, at):
        return (accy.tanh(x @ x) @ x)[at]

    values, jitted = np.eye(40, dtype=np.float32), accy.jit(step)
    x, at, beyond = (accy.asarray(v, device="cuda") for v in (values, 3, 40))
    for side in (64, 512, 2048):
        for _ in range(4):
            np.testing.assert_allclose(jitted(x, at), np.tanh(values)[3], rtol=1e-6)
        jitted(accy.ones((side, side), device="cuda"), at)  # This needs a larger arena.
    with pytest.raises(IndexError):
        np.asarray(jitted(x, beyond))
