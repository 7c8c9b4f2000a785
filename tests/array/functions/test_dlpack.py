import gc
import weakref

import numpy as np
import pytest

import accy


def test_numpy_both_ways_without_a_copy():
    source = np.arange(6.0).reshape(2, 3)
    x = accy.from_dlpack(source)
    source[0, 0] = 9
    back = np.from_dlpack(x)
    assert (x[0, 0], np.shares_memory(back, source), back.flags.writeable) == (9, True, False)
    assert not np.shares_memory(np.from_dlpack(x, copy=True), source)


def test_strided_sources_are_copied():
    source = np.arange(6).reshape(2, 3).T[::-1]
    assert accy.from_dlpack(source).tolist() == source.tolist()
    with pytest.raises(BufferError):
        accy.from_dlpack(source, copy=False)


def test_memory_lives_exactly_as_long_as_its_users():
    source = np.arange(100.0)
    alive = weakref.ref(source)
    exported = np.from_dlpack(accy.from_dlpack(source))
    del source
    gc.collect()
    assert (alive() is not None, exported[-1]) == (True, 99)
    del exported
    gc.collect()
    assert alive() is None


def test_borrowed_memory_is_never_donated():
    source = np.zeros(40)
    accy.jit(lambda x: x.at[0].set(1), donate_argnums=0)(accy.from_dlpack(source))
    assert not source.any()


@pytest.mark.parametrize("dtype", ["bool", "int8", "float16", "bfloat16", "float32"])
@pytest.mark.parametrize("shape", [(), (0, 2), (2, 3)])
@pytest.mark.parametrize("library", ["accy", "torch", "jax.numpy"])
def test_round_trip(library, shape, dtype):
    x = accy.asarray(np.arange(np.prod(shape)).reshape(shape).astype(dtype))
    theirs = pytest.importorskip(library).from_dlpack(x)
    assert (theirs.tolist(), str(theirs.dtype).removeprefix("torch.")) == (x.tolist(), dtype)
    for back in (accy.from_dlpack(theirs), accy.asarray(theirs)):
        assert (back.tolist(), back.dtype) == (x.tolist(), x.dtype)


@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_work_on_the_card_is_ordered_both_ways(library, card):
    xp = pytest.importorskip(library)
    x = accy.full((2048, 2048), 1 / 2048, device=card)
    for _ in range(20):
        x = x @ x
    theirs = xp.from_dlpack(x)
    for _ in range(20):
        theirs = theirs @ theirs
    for view in (theirs, theirs.T[::2], theirs.reshape(-1)[1:]):
        assert np.all(np.asarray(accy.from_dlpack(view) * 2048) == 1)
