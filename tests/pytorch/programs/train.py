"""train.py MODEL...: trains each for 20 steps on the GPU and on the CPU, and fails unless the losses agree."""

import sys

import models
import torch


def losses(name, device):
    model, optimiser, batches = models.build(name, device)
    return [models.step(model, optimiser, x.to(device), y.to(device)).item() for x, y in batches * 5]


for name in sys.argv[1:]:
    found, expected = torch.tensor(losses(name, "cuda")), torch.tensor(losses(name, "cpu"))
    print(f"{name}: loss {found[0]:.4f} to {found[-1]:.4f}, within {(found - expected).abs().max():.1e} of the CPU's")
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)
    assert found[-4:].mean() < 0.8 * found[:4].mean(), "the model did not learn"
