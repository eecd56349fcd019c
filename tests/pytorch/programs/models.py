"""Three small models, each with a task that it can learn. They are the same in every process."""

import torch
from torch import nn

BATCH = 16
CLASSES = 4

# A GPU would otherwise round a convolution's inputs to 10 bits.
torch.backends.cudnn.allow_tf32 = False


class Transformer(nn.Module):
    def __init__(self, length=8, width=32):
        super().__init__()
        self.tokens = nn.Embedding(CLASSES, width)
        self.places = nn.Parameter(torch.randn(length, width) / 10)
        layer = nn.TransformerEncoderLayer(width, 2, 2 * width, dropout=0.0, activation="gelu", batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2)
        self.head = nn.Linear(width, CLASSES)

    def forward(self, tokens):
        return self.head(self.encoder(self.tokens(tokens) + self.places).mean(1))


def mlp():
    model = nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 32), nn.Tanh(), nn.Linear(32, CLASSES))
    inputs = torch.randn(4 * BATCH, 20)
    return model, torch.optim.Adam, 1e-2, inputs, inputs[:, :CLASSES].argmax(1)


def cnn():
    model = nn.Sequential(
        *(nn.Conv2d(CLASSES, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(8, 16, 3, stride=2), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, CLASSES)),
    )
    labels = torch.randint(CLASSES, (4 * BATCH,))
    inputs = torch.randn(4 * BATCH, CLASSES, 12, 12) + nn.functional.one_hot(labels)[:, :, None, None]
    return model, lambda *given, lr: torch.optim.SGD(*given, lr=lr, momentum=0.9), 5e-2, inputs, labels


def transformer():
    inputs = torch.randint(CLASSES, (4 * BATCH, 8))
    return Transformer(), torch.optim.AdamW, 3e-3, inputs, inputs.mode(1).values


MODELS = {make.__name__: make for make in (mlp, cnn, transformer)}


def build(name, device):
    """A model on the device, its optimiser, and four batches on the host."""
    torch.manual_seed(0)
    model, optimiser, rate, inputs, labels = MODELS[name]()
    model.to(device)
    batches = list(zip(inputs.split(BATCH), labels.split(BATCH), strict=True))
    return model, optimiser(model.parameters(), lr=rate), batches


def step(model, optimiser, inputs, labels):
    optimiser.zero_grad()
    loss = nn.functional.cross_entropy(model(inputs), labels)
    loss.backward()
    optimiser.step()
    return loss.detach()
