"""Misuse of distributed arrays is refused, naming the argument, and leaves them working. It needs two devices."""

import sys

import numpy as np
import pytest

from gpupool import DistributedArray, Domain, HaloExchange, Stream, bind, bind_copy

domain = Domain((5, 4), periodic=(True, False))
assert (domain.parts, [stream.device for stream in domain.streams]) == ((2, 1), [0, 1])
assert [tile.slices for tile in domain.tiles] == [np.s_[0:3, 0:4], np.s_[3:5, 0:4]]
field = DistributedArray(domain)
exchange = HaloExchange(field)


def nest():
    with exchange.overlap():
        exchange()


for kind, words, mistake in [
    (ValueError, "shape must have 1, 2 or 3 axes", lambda: Domain((2, 2, 2, 2))),
    (ValueError, "shape must have 1, 2 or 3 axes", lambda: Domain(())),
    (ValueError, "shape must be at least 1", lambda: Domain((4, 0))),
    (TypeError, "shape must be an integer", lambda: Domain((4, 2.5))),
    (ValueError, "cannot be cut into 2 tiles", lambda: Domain((1, 1))),
    (ValueError, "makes 3 tiles, but there are 2", lambda: Domain(9, parts=(3,))),
    (ValueError, "with no cells", lambda: Domain((1, 9), parts=(2, 1))),
    (ValueError, "parts is .* 2 axes", lambda: Domain((4, 4), parts=(2,))),
    (ValueError, "periodic is .* 2 axes", lambda: Domain((4, 4), periodic=(True,))),
    (TypeError, "periodic must be a bool", lambda: Domain((4, 4), periodic=(0, 1))),
    (ValueError, "streams is empty", lambda: Domain(4, streams=[])),
    (TypeError, "streams must be", lambda: Domain(4, streams=Stream())),
    (TypeError, "streams must be", lambda: Domain(4, streams=["first"])),
    (TypeError, "comm must be", lambda: Domain(4, comm=object())),
    (TypeError, "domain must be", lambda: DistributedArray((4, 4))),
    (ValueError, "halo must be at least 0", lambda: DistributedArray(domain, halo=-1)),
    (ValueError, "halo is .* 2 axes", lambda: DistributedArray(domain, halo=(1, 1, 1))),
    (
        ValueError,
        r"array has shape \(5, 4\), but .* \(5, 6\)",
        lambda: field.copy_from_host(np.ones((5, 4)), boundary=True),
    ),
    (TypeError, "at least one field", HaloExchange),
    (TypeError, "field 1 must be", lambda: HaloExchange(field, field.patches[0].padded)),
    (ValueError, "field 1 has another domain", lambda: HaloExchange(field, DistributedArray(Domain((5, 4))))),
    (ValueError, "over 4096 copies", lambda: HaloExchange(DistributedArray(Domain(2, periodic=True), halo=10**5))),
    (RuntimeError, "already under way", nest),
    (TypeError, r"first\[0\] must be callable", exchange.overlap([]).__enter__),
    (ValueError, "bound to a tile's halo_stream", exchange.overlap(bind_copy([], domain.streams[0])).__enter__),
]:
    with pytest.raises(kind, match=words):
        mistake()

values = np.arange(20.0).reshape(5, 4)
field.copy_from_host(values.astype(int).tolist())
exchange()
last = field.patches[1]
np.testing.assert_array_equal(last.padded.to_host(last.tile.stream), np.pad(values[[2, 3, 4, 0]], ((0, 0), (1, 1))))


if "--numba" in sys.argv:
    from numba import cuda

    misplaced = bind(cuda.jit(lambda: None), 1, 1, (), domain.streams[0])
    with (
        pytest.raises(ValueError, match=r"first\[0\] must be bound to a tile's halo_stream"),
        exchange.overlap(misplaced),
    ):
        pass
print("OK")
