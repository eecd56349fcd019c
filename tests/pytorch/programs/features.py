"""features.py NAME...: tries parts of PyTorch that scripts commonly use, and names each that has passed."""

import copy
import io
import sys

import models
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close


def same_on_both(model, inputs, tolerance=1e-4):
    """Compares a model's output and its parameters' gradients."""

    def run(device):
        moved = copy.deepcopy(model).to(device)
        output = moved(inputs.to(device))
        output = output[0] if isinstance(output, tuple) else output
        return output, torch.autograd.grad(output.square().mean(), list(moved.parameters()))

    assert_close(run("cuda"), run("cpu"), rtol=tolerance, atol=tolerance, check_device=False)


def mixed_precision():
    for name in ("mlp", "cnn"):
        for dtype in (torch.float16, torch.bfloat16):
            model, optimiser, batches = models.build(name, "cuda")
            twin, its_optimiser, _ = models.build(name, "cpu")
            scaler = torch.GradScaler(init_scale=256)
            for inputs, labels in batches:
                optimiser.zero_grad()
                with torch.autocast("cuda", dtype):
                    loss = nn.functional.cross_entropy(model(inputs.cuda()), labels.cuda())
                scaler.scale(loss).backward()
                scaler.step(optimiser)
                scaler.update()
                assert abs(loss.item() - models.step(twin, its_optimiser, inputs, labels).item()) < 0.03


def flash_attention():
    def attend(inputs):
        output = nn.functional.scaled_dot_product_attention(*inputs.requires_grad_(), is_causal=True)
        return [it.float().cpu() for it in (output, *torch.autograd.grad(output.square().sum(), inputs))]

    inputs = torch.randn(3, 1, 2, 40, 32).half()
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        found = attend(inputs.cuda())
    assert_close(found, attend(inputs.float()), rtol=0.01, atol=0.02)


def tuned_convolutions():
    model = nn.Sequential(nn.Conv2d(4, 8, 3, groups=2), nn.BatchNorm2d(8), nn.ConvTranspose2d(8, 2, 3, stride=2))
    with torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=False):
        same_on_both(model.to(memory_format=torch.channels_last), torch.randn(2, 4, 9, 9))
        same_on_both(model.eval(), torch.randn(2, 4, 7, 7))


def recurrent_layers():
    with torch.backends.cudnn.flags(enabled=False):
        same_on_both(nn.LSTM(6, 8, 2), torch.randn(5, 3, 6))
        same_on_both(nn.GRU(6, 8), torch.randn(5, 3, 6))


def run_time_kernels():
    """PyTorch compiles these with NVRTC."""
    values = torch.rand(100) + 0.5
    for function in (torch.special.i0, torch.lgamma, torch.prod, lambda x: torch.complex(x, x).exp().abs()):
        assert_close(function(values.cuda()).cpu(), function(values), rtol=1e-4, atol=1e-5)


def random_numbers():
    torch.manual_seed(1)
    normal, kept = torch.randn(100_000, device="cuda"), nn.functional.dropout(torch.ones(100_000, device="cuda"), 0.25)
    assert_close(
        torch.stack([normal.mean(), normal.std(), kept.mean()]).cpu(), torch.tensor([0.0, 1, 1]), rtol=0, atol=0.02
    )
    assert sorted(torch.randperm(1000, device="cuda").tolist()) == list(range(1000))
    torch.manual_seed(1)
    assert torch.equal(torch.randn(100_000, device="cuda"), normal)


def graphs():
    """A whole training step, captured on a side stream."""
    model, _, batches = models.build("cnn", "cuda")
    twin, _, _ = models.build("cnn", "cpu")
    optimiser, its_optimiser = (torch.optim.SGD(it.parameters(), lr=0.05) for it in (model, twin))
    static, side, graph = [it.cuda() for it in batches[0]], torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        models.step(model, optimiser, *static)
    models.step(twin, its_optimiser, *batches[0])
    with torch.cuda.graph(graph, stream=side):
        loss = models.step(model, optimiser, *static)
    for batch in batches:
        for target, source in zip(static, batch, strict=True):
            target.copy_(source)
        graph.replay()
        assert_close(loss.cpu(), models.step(twin, its_optimiser, *batch), rtol=0, atol=1e-4)


def fused_optimiser_and_checkpoint():
    results = []
    for device in ("cuda", "cpu"):
        model, _, batches = models.build("mlp", device)
        optimiser, file = torch.optim.AdamW(model.parameters(), fused=True), io.BytesIO()
        for batch in batches:
            models.step(model, optimiser, *(it.to(device) for it in batch))
        torch.save(model.state_dict(), file)
        results.append(torch.load(io.BytesIO(file.getvalue())))
    assert_close(*results, rtol=0, atol=1e-4, check_device=False)


def two_devices():
    model, _, batches = models.build("mlp", "cuda:0")
    inputs = batches[0][0].cuda()
    alone, shared = (
        torch.autograd.grad(it(inputs).sum(), model.parameters()) for it in (model, nn.DataParallel(model))
    )
    assert_close(shared, alone, rtol=1e-4, atol=1e-4)
    assert torch.equal((inputs.to("cuda:1") * 2).to("cuda:0"), inputs * 2)


def double(tensor):
    tensor.mul_(2)
    torch.cuda.synchronize()


def shared_tensors():
    tensor = torch.arange(1000.0, device="cuda")
    child = torch.multiprocessing.get_context("spawn").Process(target=double, args=(tensor,))
    child.start()
    child.join()
    assert torch.equal(tensor.cpu(), 2 * torch.arange(1000.0))


def compiled():
    model, _, batches = models.build("mlp", "cuda")
    inputs = batches[0][0].cuda()
    found, expected = (
        torch.autograd.grad(it(inputs).softmax(1).square().sum(), model.parameters())
        for it in (torch.compile(model), model)
    )
    assert_close(found, expected, rtol=1e-4, atol=1e-4)


def profiled():
    with torch.profiler.profile() as profile:
        total = torch.ones(10, device="cuda").sum().item()
    assert total == 10
    assert "aten::sum" in [event.name for event in profile.events()]


if __name__ == "__main__":
    for name in sys.argv[1:]:
        torch.manual_seed(0)
        globals()[name]()
        print(name, flush=True)
