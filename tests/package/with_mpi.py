"""Two ranks under mpiexec, which do what the argument says."""

import ctypes
import sys

import numpy as np
from mpi4py import MPI

world = MPI.COMM_WORLD


def communicate():
    import gpupool

    comm = gpupool.Communicator.from_mpi(world)
    assert (comm.rank, comm.size, comm.device) == (world.rank, 2, world.rank)
    stream, view = gpupool.Stream(comm.device), gpupool.to_device(np.full((2, 3), comm.rank + 1.0), comm.device)
    with gpupool.group():
        comm.send(view[0], 1 - comm.rank, stream=stream)
        comm.recv(view[1], 1 - comm.rank, stream=stream)
    comm.all_reduce(view[0], stream=stream)
    assert view.to_host(stream).tolist() == [[3] * 3, [2 - comm.rank] * 3]

    # The ranks disagree, which neither can know when it calls.
    try:
        comm.all_reduce(view[0, : comm.rank + 1], stream=stream)
        stream.synchronize()
    except gpupool.CommunicatorError as error:
        sys.stdout.write(f"{error}\n")
    world.Barrier()
    comm.abort()


class Foreign:
    """A device array of a program that knows nothing of gpupool."""

    def __init__(self, size):
        driver, context, address = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_uint64()
        assert driver.cuInit(0) == driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
        assert (
            driver.cuCtxSetCurrent(context) == driver.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(size)) == 0
        )
        self.__cuda_array_interface__ = {
            "shape": (size,),
            "typestr": "|u1",
            "data": (address.value, False),
            "version": 3,
        }


if sys.argv[1] == "communicate":
    communicate()
elif world.rank == 0:
    world.Send(Foreign(int(sys.argv[1])), 1)
else:
    world.Recv(Foreign(int(sys.argv[1])), 0)
