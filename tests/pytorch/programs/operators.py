"""operators.py TYPE [NAME...]: compares the GPU with the CPU on PyTorch's own samples of its operators.

It takes the smallest, a middling and the largest sample, and prints a line of JSON for each operator.
"""

import itertools
import json
import re
import sys
import warnings

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves

TYPE, NAMES = getattr(torch, sys.argv[1]), sys.argv[2:]
DEVICES = ("cpu", "cuda")
# Those with random, uninitialised or ambiguous results, and those whose samples suit only one kind of device.
INCOMPARABLE = re.compile(
    "empty|^rand|dropout|rrelu|multi_head_attention|^(log_)?normal|^(bernoulli|cauchy|exponential|geometric|uniform)$"
    "|^mode$|multinomial|jiterator|partial_views|tensor_split|lstsq|sparse.mm.reduce"
)


def evaluate(operator, sample, device):
    """The results, and the gradients of a weighted sum of them."""
    inputs = []

    def move(value):
        if not isinstance(value, torch.Tensor):
            return value
        inputs.append(value.detach().to(device, copy=True).requires_grad_(value.requires_grad))
        return inputs[-1]

    sample = sample.transform(move)
    if "device" in sample.kwargs:
        sample.kwargs["device"] = device
    # This drops what is arbitrary, such as an eigenvector's phase.
    results = tree_leaves(sample.output_process_fn_grad(operator(sample.input, *sample.args, **sample.kwargs)))
    if operator.name in ("kthvalue", "topk"):
        # Which of equal values' indices is given is not defined.
        results = results[:1]
    outputs = [it for it in results if isinstance(it, torch.Tensor) and it.requires_grad and it.layout == torch.strided]
    if outputs and (inputs := [it for it in inputs if it.requires_grad]):
        weights = [torch.linspace(1, 2, it.numel()).view(it.shape).to(it) for it in outputs]
        results += torch.autograd.grad(outputs, inputs, weights, allow_unused=True)
    return results


def judge(operator):
    torch.manual_seed(0)
    differentiable = TYPE.is_floating_point and all(TYPE in operator.supported_backward_dtypes(it) for it in DEVICES)
    samples = list(itertools.islice(operator.sample_inputs("cpu", TYPE, requires_grad=differentiable), 60))
    samples.sort(key=lambda sample: sum(it.numel() for it in tree_leaves(sample.input) if isinstance(it, torch.Tensor)))
    for sample in samples if len(samples) <= 3 else (samples[0], samples[len(samples) // 2], samples[-1]):
        expected = evaluate(operator, sample, "cpu")
        try:
            found = evaluate(operator, sample, "cuda")
            torch.cuda.synchronize()
        except Exception as error:
            return "error", str(error)
        try:
            for pair in zip(found, expected, strict=True):
                is_rounded = isinstance(pair[1], torch.Tensor) and (pair[1].is_floating_point() or pair[1].is_complex())
                tolerance = {"rtol": 1e-3, "atol": 1e-4} if is_rounded else {}
                torch.testing.assert_close(*pair, equal_nan=True, check_device=False, **tolerance)
        except AssertionError as error:
            return "differs", str(error)
    return "same", ""


warnings.simplefilter("ignore")
for operator in op_db:
    name = operator.full_name
    is_wanted = name in NAMES if NAMES else not INCOMPARABLE.search(name)
    if is_wanted and all(operator.supports_dtype(TYPE, device) for device in DEVICES):
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            outcome, why = judge(operator)
        print(json.dumps({"name": name, "outcome": outcome, "why": why[:300]}), flush=True)
        torch.cuda.synchronize()
