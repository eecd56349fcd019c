"""Under torchrun: fails unless DistributedDataParallel matches one process that has the joined batch."""

import os

import models
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
torch.cuda.set_device(device)
dist.init_process_group("nccl", device_id=device)
rank, ranks = dist.get_rank(), dist.get_world_size()

alone, its_optimiser, batches = models.build("mlp", device)
model, optimiser, _ = models.build("mlp", device)
if rank:
    # The first broadcast must put this right.
    torch.nn.init.zeros_(model[0].weight)
shared = DistributedDataParallel(model, device_ids=[device])
for batch in batches * 5:
    expected = models.step(alone, its_optimiser, *(tensor.to(device) for tensor in batch))
    loss = models.step(shared, optimiser, *(tensor.chunk(ranks)[rank].to(device) for tensor in batch))
    dist.all_reduce(loss, dist.ReduceOp.AVG)
    torch.testing.assert_close(loss, expected, rtol=0, atol=1e-4)
torch.testing.assert_close(model.state_dict(), alone.state_dict(), rtol=0, atol=1e-4)

mine = torch.arange(2.0 * ranks, device=device) + 100 * rank
everyone = torch.stack([torch.arange(2.0 * ranks) + 100 * other for other in range(ranks)])
gathered, part, swapped = mine.new_empty(ranks, 2 * ranks), mine.new_empty(2), torch.empty_like(mine)
dist.all_gather_into_tensor(gathered, mine)
dist.reduce_scatter_tensor(part, mine)
dist.all_to_all_single(swapped, mine)
assert torch.equal(gathered.cpu(), everyone)
assert torch.equal(part.cpu(), everyone.sum(0).chunk(ranks)[rank])
assert torch.equal(swapped.cpu(), everyone.chunk(ranks, 1)[rank].flatten())
ring = [dist.P2POp(dist.isend, mine, (rank + 1) % ranks), dist.P2POp(dist.irecv, swapped, (rank - 1) % ranks)]
for request in dist.batch_isend_irecv(ring):
    request.wait()
assert torch.equal(swapped.cpu(), everyone[rank - 1])
names = [None] * ranks
dist.all_gather_object(names, f"rank {rank}")
assert names == [f"rank {other}" for other in range(ranks)]

dist.barrier()
dist.destroy_process_group()
print(f"rank {rank} of {ranks} matches")
