"""Views index, reshape, transpose, copy and fill as NumPy's arrays do, on seeded random inputs."""

import random

import numpy as np
import pytest
from kit import Interface, counting, refused

import gpupool

DTYPES = ("bool", "int8", "uint16", "float16", "float32", "int64", "complex64", "complex128")


def random_term(rng):
    def bound():
        return rng.choice([None, None, rng.randint(-8, 8), rng.choice([-1, 1]) * 10**30, np.int16(rng.randint(-3, 3))])

    kinds = [rng.randint(-5, 4), slice(bound(), bound(), rng.choice([None, 1, 2, 3, -1, -2, 2**70])), None, ...]
    return rng.choices(kinds, weights=[2, 6, 1, 1])[0]


def random_step(rng, array):
    """An operation for either kind of array. Some are wrong."""
    kind = rng.choice(["index", "index", "transpose", "reshape"])
    if kind == "transpose":
        axes = [axis - rng.choice([0, array.ndim]) for axis in rng.sample(range(array.ndim), array.ndim)]
        axes = rng.choice([axes, axes, axes[1:], [*axes, 0], None])
        return lambda a: a.transpose(axes)
    if kind == "reshape":
        shape, rest = [], array.size
        for _ in range(rng.randint(0, 3)):
            shape.append(rng.choice([n for n in range(1, 13) if rest % n == 0]))
            rest //= shape[-1]
        shape.insert(rng.randint(0, len(shape)), rng.choice([rest, rest, -1, rest + 1]))
        return lambda a: a.reshape(shape, copy=False) if isinstance(a, np.ndarray) else a.reshape(*shape)
    terms = tuple(random_term(rng) for _ in range(rng.randint(0, min(array.ndim + 1, 8 - array.ndim))))
    index = terms[0] if len(terms) == 1 else terms
    # The ellipsis keeps NumPy from giving a scalar.
    return lambda a: a[(*terms, ...)] if isinstance(a, np.ndarray) and ... not in terms else a[index]


def test_chains_of_operations_select_what_numpy_selects():
    rng, compared, errors = random.Random(1), 0, 0
    for _ in range(40):
        host = counting([rng.randint(1, 6) for _ in range(rng.randint(0, 4))], rng.choice(DTYPES))
        base = gpupool.to_device(host)
        for chain in range(60):
            array, view = host, base
            for _ in range(4):
                step = random_step(rng, array)
                try:
                    array = step(array)
                except (IndexError, ValueError) as error:
                    errors += 1
                    with pytest.raises(IndexError if type(error) is IndexError else ValueError):
                        step(view)
                    continue
                view = step(view)
                assert (view.shape, view.size, view.nbytes) == (array.shape, array.size, array.nbytes)
                assert (view.c_contiguous, view.f_contiguous) == (array.flags.c_contiguous, array.flags.f_contiguous)
                if array.size:
                    compared += 1
                    assert view.ptr - base.ptr == array.ctypes.data - host.ctypes.data
                    assert all(
                        n == 1 or a == b for n, a, b in zip(view.shape, view.strides, array.strides, strict=True)
                    )
            if chain % 10 == 0:
                np.testing.assert_array_equal(view.to_host(), array, strict=True)
    assert compared > 3000
    assert errors > 500


def random_window(rng, shape, side):
    """A selection of `shape` from a cube, with any steps and its axes in any order."""
    order, cuts = rng.sample(range(len(shape)), len(shape)), []
    for axis in np.argsort(order):
        step = rng.choice([1, 1, 1, 2, -1, -2])
        first = rng.randint(0, side - 1 - (shape[axis] - 1) * abs(step))
        cuts.append((slice(first, first + (shape[axis] - 1) * abs(step) + 1), slice(None, None, step)))
    return lambda a: a[(*(cut[0] for cut in cuts), ...)][(*(cut[1] for cut in cuts), ...)].transpose(order)


@pytest.mark.parametrize("dtype", ["int8", "float16", "float32", "complex128"])
def test_copies_and_fills_change_what_numpy_changes(dtype):
    rng, side = random.Random(dtype), 12
    streams = [gpupool.Stream(device) for device in (0, 1)]
    for ndim in (1, 2, 3):
        hosts = [counting([side] * ndim, dtype, start) for start in (0, 7, 50)]
        views = [gpupool.to_device(host, device) for host, device in zip(hosts, (0, 0, 1), strict=True)]
        for number in range(25):
            shape = [rng.randint(1, 6) for _ in range(ndim)]
            to, source = random_window(rng, shape, side), random_window(rng, shape, side)
            i, j, stream = rng.randrange(3), rng.randrange(3), rng.choice(streams)
            own = streams[views[i].device]
            if number % 5 == 0:
                value = rng.choice([0, 3, 2 - 5j if dtype == "complex128" else -2])
                to(hosts[i])[...] = value
                to(views[i]).fill(value, own)
            elif number % 5 == 1:
                to(hosts[i])[...] = values = source(hosts[j]).copy(order="F")
                to(views[i]).copy_from_host(values, own)
            else:
                to(hosts[i])[...] = source(hosts[j]).copy()
                gpupool.copy(to(views[i]), source(views[j]), stream)
            np.testing.assert_array_equal(views[i].to_host(), hosts[i], strict=True)


@pytest.mark.parametrize("shift", [(0, 1), (1, 0), (0, 4), (3, 4), (1, 3)])
def test_windows_of_one_array_may_overlap(shift):
    host = counting((8, 8))
    view = gpupool.to_device(host)
    low, high = (np.s_[row : row + 4, column : column + 4] for row, column in ((0, 0), shift))
    for target, source in ((low, high), (high, low)):
        host[target] = host[source].copy()
        gpupool.copy(view[target], view[source])
    np.testing.assert_array_equal(view.to_host(), host)


def test_bound_copies_run_in_order_at_every_call():
    host, stream = counting((6, 7)), gpupool.Stream(1)
    first, second = gpupool.to_device(host), gpupool.zeros((7, 6), device=1)
    turn = gpupool.bind_copy([(second, first.T), (first, second.T[::-1])], stream)
    for _ in range(3):
        turn()
    np.testing.assert_array_equal(first.to_host(), host[::-1])


def test_a_broadcast_array_can_be_read_but_not_written():
    rows = gpupool.view(Interface(gpupool.to_device([1.0, 2.0]), shape=(9, 2), strides=(0, 8)))
    assert rows.to_host().tolist() == [[1, 2]] * 9
    with refused(ValueError, "target: it is broadcast"):
        gpupool.copy(rows, gpupool.empty((9, 2)))


def test_what_a_view_cannot_do_is_refused():
    view = gpupool.to_device(counting((3, 4)))
    assert [row.to_host()[0] for row in view] == [0, 4, 8]
    for index in ([0, 1], True, 1.0, "a", np.array([0, 1]), 2**70, view, (None,) * 7):
        with pytest.raises(IndexError):
            view[index]
    with refused(ValueError, "step cannot be zero"):
        view[::0]
    with refused(ValueError, r"cannot reshape \(4, 3\) to \(12,\) without a copy"):
        view.T.reshape(12)
    with refused(ValueError, "cannot reshape"):
        view.reshape(-1, -1)
    with refused(TypeError, "to_host"):
        np.asarray(view)
    with refused(TypeError, "no length"):
        len(view[0, 0])
