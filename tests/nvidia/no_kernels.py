"""Fails unless PyTorch's calls of cuBLAS, cuBLASLt and cuDNN give the CPU's results. None needs a kernel of its own."""

import pytest
import torch
from torch.nn import functional

aten = torch.ops.aten


def compare(operation, *inputs):
    found = operation(*(it.cuda() for it in inputs))
    torch.testing.assert_close(found, operation(*inputs), check_device=False, rtol=1e-4, atol=1e-4)


torch.manual_seed(0)
torch.backends.cudnn.allow_tf32 = False
a, b, bias = torch.randn(8, 16), torch.randn(24, 16), torch.randn(24)
compare(lambda a, b: a @ b.T, a, b)
compare(lambda a, b: a.view(2, 4, 16) @ b.view(2, 12, 16).mT, a, b)
compare(functional.linear, a, b, bias)
x, w, dy, how = torch.randn(2, 4, 9, 9), torch.randn(6, 2, 3, 3), torch.randn(2, 6, 5, 5), ([2, 2], [1, 1], [1, 1])
compare(lambda x, w: functional.conv2d(x, w, None, *how, 2), x, w)
compare(lambda *it: aten.convolution_backward(*it, None, *how, False, [0, 0], 2, [True, True, False])[:2], dy, x, w)
compare(lambda *it: functional.batch_norm(*it, training=True), x, *(torch.rand(4) for _ in range(4)))

# The software device has no attention. That it is the graph that is refused shows that all of its parts were taken.
q = torch.empty(2, 4, 128, 64, dtype=torch.float16, device="cuda")
sums, seed = q.new_empty(2, 4, 128, 1, dtype=torch.float32), q.new_empty((), dtype=torch.int64)
with pytest.raises(RuntimeError, match="OPERATIONGRAPH_DESCRIPTOR: cudnnFinalize Failed"):
    aten._scaled_dot_product_cudnn_attention(q, q, q, None, True, 0.0, True)
with pytest.raises(RuntimeError, match="OPERATIONGRAPH_DESCRIPTOR: cudnnFinalize Failed"):
    aten._scaled_dot_product_cudnn_attention_backward(q, q, q, q, q, sums, seed, seed, *[None] * 3, 128, 128, 0.1, True)
