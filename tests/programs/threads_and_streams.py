"""Host threads with a stream each, pinned and mapped arrays, and a pipeline across two devices."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numba import cuda

SIZE = 20_000
ROUNDS = 10


@cuda.jit("void(int64[::1], int64)")
def mix(values, key):
    for i in range(cuda.grid(1), values.size, cuda.gridsize(1)):
        values[i] = values[i] * 3 + key


def mixed(values, keys):
    """What `mix` makes of the values. The order of the keys matters."""
    for key in keys:
        values = values * 3 + key
    return values


def round_trips(worker):
    """Each round reads the pinned array that the round before wrote, with no wait between."""
    with cuda.gpus[worker % 2]:
        stream = cuda.stream()
        start = np.arange(SIZE) + worker
        pinned = cuda.pinned_array_like(start)
        pinned[:] = start
        for key in range(ROUNDS):
            values = cuda.to_device(pinned, stream)
            mix[16, 128, stream](values, key)
            values.copy_to_host(pinned, stream)
        stream.synchronize()
        np.testing.assert_array_equal(pinned, mixed(start, range(ROUNDS)))


def host_memory():
    start = np.arange(SIZE)
    mapped = cuda.mapped_array_like(start)
    mapped[:] = start
    mix[16, 128](mapped, 1)
    cuda.synchronize()
    mapped += 5
    mix[16, 128](mapped, 2)
    cuda.synchronize()
    np.testing.assert_array_equal(mapped, mixed(mixed(start, [1]) + 5, [2]))

    registered, stream = start.copy(), cuda.stream()
    with cuda.pinned(registered):
        values = cuda.to_device(registered, stream)
        mix[16, 128, stream](values, 3)
        values.copy_to_host(registered, stream)
        stream.synchronize()
    np.testing.assert_array_equal(registered, mixed(start, [3]))


def pipeline():
    """Only an event keeps the second device from copying before the first has finished."""
    start = np.arange(SIZE)
    with cuda.gpus[0]:
        producer, produced = cuda.stream(), cuda.event()
        first = cuda.to_device(start, producer)
        for key in range(ROUNDS):
            mix[16, 128, producer](first, key)
        produced.record(producer)
    with cuda.gpus[1]:
        consumer = cuda.stream()
        second = cuda.device_array_like(start, consumer)
        produced.wait(consumer)
        second.copy_to_device(first, consumer)
        mix[16, 128, consumer](second, 99)
        result = second.copy_to_host(stream=consumer)
        consumer.synchronize()
    np.testing.assert_array_equal(result, mixed(start, [*range(ROUNDS), 99]))


def main():
    # Numba loads a kernel at its first launch on a device, and that step is not thread-safe.
    for gpu in cuda.gpus:
        with gpu:
            mix[1, 1](cuda.to_device(np.zeros(1, np.int64)), 0)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(round_trips, range(8)))
    host_memory()
    pipeline()


if __name__ == "__main__":
    main()
