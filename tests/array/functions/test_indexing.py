import numpy as np
import pytest

import accy


def random_index(rng, shape):
    items, axis = [], 0
    while axis < len(shape) and rng.random() < 0.9:
        n = shape[axis]
        bounds = [None, None, *range(-n - 2, n + 3)]
        match rng.integers(8):
            case 0:
                item = int(rng.integers(-n - 1, n + 1))
            case 1 | 2:
                item = slice(rng.choice(bounds), rng.choice(bounds), rng.choice([None, 1, 2, -1, -3]))
            case 3 if n:
                item = rng.integers(-n, n, [(), (2,), (3, 1), (1,)][rng.integers(4)])
            case 4:
                item = rng.random(shape[axis : axis + rng.integers(1, 3)]) < 0.4
                axis += item.ndim - 1
            case 5 if not any(item is ... for item in items):
                item = ...
                axis = rng.integers(axis, len(shape) + 1) - 1
            case _:
                item = [None, None, True, False][rng.integers(4)]
                axis -= 1
        items.append(item)
        axis += 1
    if any(item is ... for item in items):
        items += [slice(None)] * (len(shape) - axis)
    return tuple(items)


def test_random_indices_act_as_numpys_do(device, thorough):
    rng = np.random.default_rng(0)
    for _ in range((400 if device == "reference" else 12) * (10 if thorough else 1)):
        shape = tuple(rng.choice([0, 1, 2, 3, 3, 4, 5, 5], rng.integers(5)).tolist())
        x, index = rng.integers(99, size=shape), random_index(rng, shape)
        array = accy.asarray(x, device=device)
        try:
            expected = x[index]
        except IndexError:
            with pytest.raises(IndexError):
                array[index].tolist()
            continue
        np.testing.assert_array_equal(array[index], expected, str((shape, index)), strict=True)
        values = rng.integers(99, size=expected.shape)
        x[index] = values
        np.testing.assert_array_equal(array.at[index].set(values), x, str((shape, index)), strict=True)


@pytest.mark.parametrize(
    "index", [1.5, "a", np.ones(2), (0, 0, 0), (..., ...), np.ones(4, bool), 3, 2**70, [0, 9]]
)
def test_bad_indices(index):
    with pytest.raises(IndexError):
        accy.ones((3, 3))[index]


def test_narrow_index_arrays_reach_the_end_of_long_axes(device):
    x = accy.arange(1000, device=device)
    assert x[np.int8([-1, 127])].tolist() == [999, 127]
    assert x[np.uint8([255])].tolist() == [255]


def test_concrete_scalars_bound_slices_and_shapes():
    values, count = accy.compact(accy.arange(6), accy.arange(6) % 2 == 1)
    assert (values[:count].tolist(), accy.zeros(count).shape) == ([1, 3, 5], (3,))


def test_constant_masks_work_inside_jit():
    mask = np.array([True, False, True])
    on_device = accy.asarray(mask)
    assert accy.jit(lambda x: x[mask] + x[on_device])(accy.arange(3)).tolist() == [0, 4]


def test_a_float_array_is_not_silently_written_into_integers():
    with pytest.raises(TypeError, match="astype"):
        accy.arange(3).at[0].set(accy.ones(()))


@pytest.mark.parametrize("count", [6, 7])
def test_a_few_columns_of_many_rows(count):
    x = np.arange(3275.0 * 23).reshape(-1, 23)
    np.testing.assert_array_equal(accy.asarray(x)[:, :count], x[:, :count])
