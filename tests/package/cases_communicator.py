"""A communicator whose ranks are all in this process."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from kit import counting, held, refused

import gpupool

DEVICES = (0, 1, 0)
INPUTS = [counting((3, 2), start=10 * rank) for rank in range(3)]


@pytest.fixture(scope="module")
def ranks():
    return [(comm, gpupool.Stream(comm.device)) for comm in gpupool.Communicator.local(DEVICES)]


def results(ranks, shape, call, inputs=INPUTS):
    """Each rank's target after `call(comm, source, target, stream=stream)`. No rank keeps its source."""
    targets = [gpupool.zeros(shape, inputs[0].dtype, device) for device in DEVICES]
    with gpupool.group():
        for (comm, stream), host, target in zip(ranks, inputs, targets, strict=True):
            call(comm, gpupool.to_device(host, comm.device), target, stream=stream)
    return np.array([target.to_host() for target in targets])


def test_every_collective_gives_numpys_result(ranks):
    kind, everything, total = gpupool.Communicator, np.array(INPUTS), sum(INPUTS)

    def ring(comm, source, target, stream):
        comm.send(source, (comm.rank + 1) % 3, stream=stream)
        with gpupool.group():
            comm.recv(target, (comm.rank - 1) % 3, stream=stream)

    def broadcast(comm, source, target, stream):
        gpupool.copy(target, source, stream)
        comm.broadcast(target, root=2, stream=stream)

    for shape, call, expected in [
        ((3, 2), kind.all_reduce, [total] * 3),
        ((3, 2), lambda *a, **k: kind.all_reduce(*a, op="max", **k), [INPUTS[2]] * 3),
        ((3, 2), lambda *a, **k: kind.reduce(*a, root=1, op="avg", **k), [0 * total, INPUTS[1], 0 * total]),
        ((2,), kind.reduce_scatter, total),
        ((3, 3, 2), kind.all_gather, [everything] * 3),
        ((3, 2), kind.all_to_all, everything.transpose(1, 0, 2)),
        ((3, 3, 2), kind.gather, [everything, 0 * everything, 0 * everything]),
        ((2,), lambda *a, **k: kind.scatter(*a, root=1, **k), INPUTS[1]),
        ((3, 2), broadcast, [INPUTS[2]] * 3),
        ((3, 2), ring, np.roll(everything, 1, axis=0)),
    ]:
        np.testing.assert_array_equal(results(ranks, shape, call), expected)
    np.testing.assert_array_equal(results(ranks, (3, 2), kind.all_reduce, everything * 1j), [total * 1j] * 3)
    np.testing.assert_array_equal(results(ranks, (3, 3, 2), kind.all_gather, everything.astype("i2"))[1], everything)


def test_calls_do_not_wait_and_can_be_captured(ranks):
    views = [gpupool.to_device(np.ones(4, "i4"), device) for device in DEVICES]

    def step():
        with gpupool.group():
            for (comm, stream), view in zip(ranks, views, strict=True):
                comm.all_reduce(view, stream=stream)

    with held(ranks[1][1]):
        step()
    with gpupool.capture(*(stream for _, stream in ranks)) as graph:
        step()
    graph(2)
    assert [view.to_host().tolist() for view in views] == [[27] * 4] * 3


def test_each_rank_may_have_a_thread(ranks):
    def work(rank):
        comm, stream = rank
        view = gpupool.to_device([comm.rank + 1.0], comm.device)
        comm.all_reduce(view, op="prod", stream=stream)
        return view.to_host(stream).item()

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(work, ranks)) == [6, 6, 6]


def test_errors_name_the_argument(ranks, monkeypatch):
    comm, view = ranks[0][0], gpupool.zeros((3, 2))
    monkeypatch.setattr(threading, "active_count", lambda: 1)
    for kind, message, call in [
        (TypeError, "source: it is a host array", lambda: comm.all_reduce(INPUTS[0])),
        (TypeError, "target: its dtype is float32", lambda: comm.all_reduce(view, gpupool.empty(6, "f4"))),
        (ValueError, "target: its shape .* has 6 elements, but must have 18", lambda: comm.all_gather(view, view)),
        (ValueError, "source: its 2 elements do not divide among 3", lambda: comm.reduce_scatter(view[0], view[1])),
        (ValueError, "target: it is on device 1", lambda: comm.recv(gpupool.empty(1, device=1), 1)),
        (ValueError, "source: it is not contiguous", lambda: comm.send(view.T, 1)),
        (ValueError, "target: it overlaps", lambda: comm.all_gather(view[1], view)),
        (TypeError, "source: NCCL has no such reduction .* bool", lambda: comm.all_reduce(gpupool.empty(1, bool))),
        (TypeError, "target: the root must pass", lambda: comm.gather(view, None)),
        (ValueError, "op: `mean`", lambda: comm.all_reduce(view, op="mean")),
        (ValueError, "peer: there is no rank 3", lambda: comm.send(view, 3)),
        (ValueError, "stream: it is of device 1", lambda: comm.all_reduce(view, stream=ranks[1][1])),
        (ValueError, "unique_id", lambda: gpupool.Communicator(b"id", 0, 1)),
        (gpupool.CommunicatorError, "inside one `with gpupool.group", lambda: comm.all_reduce(view)),
        (gpupool.CommunicatorError, "inside one `with gpupool.group", lambda: comm.send(view, 1)),
    ]:
        with refused(kind, message):
            call()
    with refused(ValueError, "root"), gpupool.group():
        comm.all_reduce(view)
        comm.broadcast(view, root=-1)
    np.testing.assert_array_equal(results(ranks, (3, 2), gpupool.Communicator.all_reduce)[0], sum(INPUTS))


def test_what_would_run_ahead_of_a_group_is_refused_in_it():
    field = gpupool.DistributedArray(gpupool.Domain(4))
    for call in (field.to_host, gpupool.HaloExchange(field), gpupool.capture(gpupool.Stream()).__enter__):
        with refused(RuntimeError, "cannot be inside `with gpupool.group"), gpupool.group():
            call()


def test_a_closed_communicator_says_so():
    with gpupool.Communicator(gpupool.Communicator.unique_id(), 0, 1, device=1) as comm:
        comm.all_reduce(view := gpupool.to_device([2.0], 1))
    assert view.to_host() == 2
    with refused(gpupool.CommunicatorError, "closed"):
        comm.all_reduce(view)


def test_a_graph_does_not_run_on_an_aborted_communicator():
    [comm], stream, view = gpupool.Communicator.local([0]), gpupool.Stream(), gpupool.zeros(2)
    with gpupool.capture(stream) as graph:
        comm.all_reduce(view, stream=stream)
    comm.abort()
    with refused(gpupool.CommunicatorError, "closed"):
        graph()
