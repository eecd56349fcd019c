"""One task of a Slurm step: it checks collectives with the others, and prints its devices. The argument is a folder."""

import json
import os
import sys
from pathlib import Path

sys.path += [str(Path(__file__).parents[1]), str(Path(__file__).parents[1] / "collectives")]
from ranks import Rank, UniqueId, nccl, unique_id
from smoke import check

from harness import wait_until
from puppet import Commands

number, size = int(os.environ["SLURM_PROCID"]), int(os.environ["SLURM_NTASKS"])
key = Path(sys.argv[1], "key")
if number == 0:
    key.with_suffix(".new").write_bytes(bytes(unique_id()))
    key.with_suffix(".new").replace(key)
wait_until(key.exists, "the first rank has written the key")
rank = Rank(number)
rank.join(size, UniqueId.from_buffer_copy(key.read_bytes()))
check([rank], size, 7, 100_003, is_registered=False)
nccl.CommDestroy(rank.handle)
print(json.dumps(Commands().uuids()))
