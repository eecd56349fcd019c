"""steps.py COUNT: trains each model for COUNT steps. A step waits once, to read its loss."""

import sys

import models

for name in models.MODELS:
    model, optimiser, batches = models.build(name, "cuda")
    batches = [(x.pin_memory(), y.pin_memory()) for x, y in batches]
    for index in range(int(sys.argv[1])):
        inputs, labels = (tensor.cuda(non_blocking=True) for tensor in batches[index % len(batches)])
        loss = models.step(model, optimiser, inputs, labels).item()
    print(name, loss)
