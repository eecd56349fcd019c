"""Tries what needs a library or call that is not forwarded, and prints each error. The device must go on working."""

import json

import torch

square = torch.eye(4, device="cuda") + 1
cases = {
    "cuFFT": lambda: torch.fft.rfft(square),
    "cuSPARSE": lambda: square.to_sparse_csr() @ square,
    "cuSOLVER": lambda: torch.linalg.cholesky(square),
    "cuDNN": lambda: torch.nn.LSTM(4, 4).cuda()(square)[0],
}
errors = {}
for library, case in cases.items():
    try:
        case().cpu()
    except RuntimeError as error:
        errors[library] = str(error)
assert square.sum().item() == 20
print(json.dumps(errors))
