"""Views, prepared launches, collectives and graphs for multi-GPU Python, none of which makes the host wait.

It works on any CUDA driver, with or without `gpupool run`. Importing it loads no driver.
"""

from gpupool._core import (
    BoundCopy,
    BoundKernel,
    Communicator,
    CommunicatorError,
    CudaError,
    Event,
    Graph,
    Stream,
    View,
    __version__,
    as_stream,
    bind,
    bind_copy,
    capture,
    copy,
    device_count,
    empty,
    group,
    to_device,
    view,
    zeros,
)
from gpupool._distributed import DistributedArray, Domain, Patch, Tile
from gpupool._exchange import HaloExchange

__all__ = [
    "BoundCopy",
    "BoundKernel",
    "Communicator",
    "CommunicatorError",
    "CudaError",
    "DistributedArray",
    "Domain",
    "Event",
    "Graph",
    "HaloExchange",
    "Patch",
    "Stream",
    "Tile",
    "View",
    "__version__",
    "as_stream",
    "bind",
    "bind_copy",
    "capture",
    "copy",
    "device_count",
    "empty",
    "group",
    "to_device",
    "view",
    "zeros",
]
