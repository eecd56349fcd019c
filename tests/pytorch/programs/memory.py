"""memory.py COUNT: fills COUNT tensors of 32 MiB, and prints what CUDA said of memory and how many fitted."""

import json
import sys

import torch

free, total = torch.cuda.mem_get_info()
tensors, error = [], None
try:
    for index in range(int(sys.argv[1])):
        tensors.append(torch.full((8 << 20,), index, dtype=torch.int32, device="cuda"))
except torch.OutOfMemoryError as raised:
    error = type(raised).__name__
left = torch.cuda.mem_get_info()[0]
for index, tensor in enumerate(tensors):
    assert (tensor.add_(1).cpu() == index + 1).all()
print(json.dumps({"total": total, "free": free, "left": left, "tensors": len(tensors), "error": error}))
