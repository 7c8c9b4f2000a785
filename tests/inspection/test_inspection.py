import dataclasses
import json

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import accy
from accy.inspection import reports

A, B = np.ones((64, 96), np.float32), np.ones((96, 80), np.float32)


@pytest.fixture(autouse=True)
def round_limits(monkeypatch, request):
    if "limits" not in request.node.name:
        monkeypatch.setattr(reports, "copy_rate", lambda device: 1e9)
        monkeypatch.setattr(reports, "peak_rate", lambda device, dtype: 1e9)


@pytest.fixture
def compiled(device):
    if device == "reference":
        pytest.skip("the reference has no kernels")
    with accy.default_device(device):
        yield device


def layer(a, b):
    hidden = accy.nn.relu(a @ b)
    return accy.cumsum(hidden.ravel())


FIRST = layer.__code__.co_firstlineno + 1


def test_explain_ties_kernels_to_ops_and_lines(compiled, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    report = accy.explain(layer, accy.spec(accy.float32, A.shape), B)
    product, *rest = report.kernels
    assert {"product", "relu"} <= set(product.ops)
    assert (product.lines[0], rest[-1].lines[0]) == ((__file__, FIRST), (__file__, FIRST + 1))
    assert product.flops == pytest.approx(2 * 64 * 96 * 80, rel=0.02)
    assert product.bytes >= A.nbytes + B.nbytes + 4 * 64 * 80
    assert report.floor(product) == (product.flops / 1e9, "arithmetic")
    assert (report.memory["arguments"], report.memory["results"]) == (A.nbytes + B.nbytes, 4 * 64 * 80)
    assert product.choice.startswith(product.name)
    assert f"test_inspection.py:{FIRST}" in str(report)


def test_every_stage_has_its_text(compiled):
    report = accy.explain(layer, A, B)
    assert "dot_general" in report.stage("traced")
    assert "custom_call" in report.stage("selected")
    assert report.stage("kernels", 0).startswith(f"kernel {report.kernels[0].name}")
    name, word = {"cpu": ("assembly", "kernel:"), "cuda": ("ptx", ".entry"), "webgpu": ("wgsl", "@compute")}[
        compiled
    ]
    assert word in report.stage(name)
    with pytest.raises(TypeError, match="choose from"):
        report.stage("lexed")


def test_profile_counts_what_ran_and_writes_a_trace(compiled, tmp_path):
    def settle(x, limit):
        return accy.while_loop(
            lambda pair: pair[1] < limit, lambda pair: (pair[0] @ pair[0], pair[1] + 1), (x, 0)
        )

    x = accy.eye(200)
    report = accy.profile(accy.jit(settle, static_argnums=1, donate_argnums=0), x, 7)
    assert sum(row.flops for row in report.kernels) == pytest.approx(7 * 2 * 200**3, rel=0.02)
    assert list(report.lines) and report.seconds > 0
    assert_array_equal(x, np.eye(200))
    report.save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert len(events) == sum(row.launches for row in report.kernels)
    assert {event["ph"] for event in events} == {"X"}


def test_limits_are_measured(compiled):
    if compiled == "webgpu":
        pytest.skip("a software driver takes long over the large product")
    assert " of arithmetic" in str(accy.profile(accy.matmul, *[accy.ones((512, 512))] * 2))


def test_names_stay_text():
    def function(x):
        return -x

    function.__name__ = "<b>[red]"
    report = accy.explain(function, A)
    assert "<b>[red]" in str(report)
    assert "&lt;b&gt;[red]" in report._repr_html_()


def test_mistakes_are_explained():
    with pytest.raises(TypeError, match="needs arrays"):
        accy.profile(accy.sin, accy.spec(accy.float32, 3))
    with pytest.raises(TypeError, match="under a transform"):
        accy.jit(lambda x: accy.explain(accy.sin, x))(A)


def test_a_function_that_keeps_compiling_warns_once():
    @accy.jit
    def step(rate, batch):
        return batch["x"]

    with pytest.warns(
        RuntimeWarning, match=r"batch\['x'\] changed from float32\[8\] to float32\[9\]"
    ) as caught:
        for n in range(25):
            step(0.5 * n, {"x": np.ones(n, np.float32)})
    assert [warning.filename for warning in caught] == [__file__]


def test_recompiles_are_noticed_when_the_arguments_look_the_same():
    Scaled = accy.tree.register_dataclass(dataclasses.make_dataclass("Scaled", ["x", "scale"]), ["x"])
    by_tuple, by_field = accy.jit(lambda x, axes: x, static_argnums=1), accy.jit(lambda s: s.x)
    with pytest.warns(RuntimeWarning, match=r"argument axes changed from \(0, .* to another"):
        [by_tuple(1.0, (0,) * 9 + (n,)) for n in range(10)]
    with pytest.warns(RuntimeWarning, match="static field"):
        [by_field(Scaled(1.0, n)) for n in range(10)]


def test_a_kernel_that_is_not_there_is_named():
    with pytest.raises(IndexError, match="no kernel 3 among the 1"):
        accy.explain(accy.exp, 1.0).stage("kernels", 3)
