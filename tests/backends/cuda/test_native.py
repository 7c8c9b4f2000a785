import ctypes

import pytest

pytest.importorskip("cuda.bindings", reason="needs the cuda extra")

from accy.backends.cuda import native


def test_parameters_reach_the_driver_inside_the_context(monkeypatch):
    seen, word = [], ctypes.c_uint64

    def launch(config, function, parameters, extra):
        seen.append((config, function, [parameters[n][0] for n in range(3)], extra))
        return 7

    stand_ins = [
        ctypes.CFUNCTYPE(ctypes.c_int, word)(lambda context: seen.append(context) or 0),
        ctypes.CFUNCTYPE(ctypes.c_int, word, word, ctypes.POINTER(ctypes.POINTER(word)), word)(launch),
        ctypes.CFUNCTYPE(ctypes.c_int, word)(lambda _: seen.append("popped") or 0),
    ]
    monkeypatch.setattr(
        native, "_entry_points", lambda: [ctypes.cast(f, ctypes.c_void_p).value for f in stand_ins]
    )
    table = native.table(11, 22, 33, [(0, 2), (44, 0), (0, 1)])
    call = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)(native.launcher())
    assert call((word * 3)(ctypes.addressof(table), 55, 66)) == 7
    assert seen == [11, (22, 33, [66, 44, 55], 0), "popped"]
