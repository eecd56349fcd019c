"""Fails unless batches from a DataLoader's forked workers reach the GPU whole, through pinned memory."""

import torch
from torch.utils.data import DataLoader, TensorDataset

rows = torch.arange(256 * 1024, dtype=torch.float32).view(256, 1024)
# The workers are forked from a process that already uses CUDA.
seen = torch.zeros(256, 1024, device="cuda")
loader = DataLoader(TensorDataset(torch.arange(256), rows), batch_size=16, shuffle=True, num_workers=2, pin_memory=True)
for _ in range(3):
    for places, batch in loader:
        assert batch.is_pinned()
        seen[places.cuda(non_blocking=True)] += batch.cuda(non_blocking=True)
result = torch.empty_like(rows, pin_memory=True).copy_(seen, non_blocking=True)
torch.cuda.synchronize()
assert torch.equal(result, 3 * rows)
