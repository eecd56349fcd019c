"""What `bind` needs to know of Numba's kernels and cuda.core's. Neither library is imported until the program has.

The form of an argument is a tuple that starts with its kind. The core's `Parameter` reads them.
"""

import ctypes
import enum
import importlib
import inspect
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gpupool._core import View

Form = tuple[Any, ...]


class Loaded(NamedTuple):
    """A kernel that the current context can launch."""

    handle: int
    # What keeps the handle valid.
    code: object
    is_cooperative: bool
    forms: list[Form]
    # The offset and the size of each parameter, as the driver has them.
    slots: list[tuple[int, int]]


def _is_instance(value: object, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _is_numba(kernel: object) -> bool:
    return _is_instance(kernel, "numba.cuda.dispatcher", "CUDADispatcher")


def names(kernel: Any, count: int) -> Sequence[str | None]:
    """The name of each of `count` arguments, where the kernel has names."""
    found: Sequence[str | None]
    if _is_numba(kernel):
        found = list(inspect.signature(kernel.py_func).parameters)
    elif _is_instance(kernel, "cuda.core", "Kernel"):
        found = [None] * kernel.num_arguments
    else:
        raise TypeError(f"kernel: expected a kernel of numba.cuda.jit or cuda.core, not {type(kernel).__name__}")
    if len(found) != count:
        raise TypeError(f"args: the kernel takes {len(found)} arguments, not {count}")
    return found


def load(kernel: Any, args: list[Any], labels: list[str]) -> Loaded:
    """Compile and load the kernel for arguments whose arrays are views. Errors name an argument by its label."""
    if not _is_numba(kernel):
        slots = _slots(kernel)
        forms = [_c_form(value, size) for value, (_, size) in zip(args, slots, strict=True)]
        return Loaded(int(kernel.handle), kernel, False, forms, slots)
    # Numba does these in Python around each launch.
    for option, remedy in (("debug", "raise its exceptions"), ("extensions", "run them"), ("device", "launch it")):
        if kernel.targetoptions.get(option):
            raise ValueError(f"kernel: it was compiled with `{option}`, and a bound launch cannot {remedy}")
    compiled = _overload(kernel, tuple(map(_numba_type, args, labels)))
    # This loads it on the current device, if it was compiled on another.
    compiled.bind()
    function = compiled.library.get_cufunc()
    forms = [_numba_form(type_) for type_ in compiled.argument_types]
    return Loaded(int(function.handle), (compiled, function), compiled.cooperative, forms, _slots(function.kernel))


def _slots(kernel: Any) -> list[tuple[int, int]]:
    return [(parameter.offset, parameter.size) for parameter in kernel.arguments_info]


def _order(view: View) -> str:
    return "C" if view.c_contiguous else "F" if view.f_contiguous else "A"


def _c_form(value: Any, size: int) -> Form:
    """A Python number has no size of its own, so it takes the parameter's."""
    if isinstance(value, View):
        # The kernel gets no strides.
        return ("pointer", value.dtype, value.ndim, _order(value).replace("A", "C"), not value.readonly)
    if isinstance(value, np.number | np.bool_):
        return ("scalar", value.dtype)
    if isinstance(value, ctypes._SimpleCData | ctypes.Structure | ctypes.Union | ctypes.Array | np.void | bytes):
        return ("bytes", size)
    if isinstance(value, int) and size in (1, 2, 4, 8):
        return ("scalar", f"u{size}" if value >= 1 << (size * 8 - 1) else f"i{size}")
    if isinstance(value, float) and size in (2, 4, 8):
        return ("scalar", f"f{size}")
    if isinstance(value, complex) and size in (8, 16):
        return ("scalar", f"c{size}")
    return ("unsupported", type(value).__name__)


def _numba(module: str) -> Any:
    return importlib.import_module(f"numba.cuda.{module}")


def _numba_type(value: Any, label: str) -> Any:
    types = _numba("types")
    if isinstance(value, View):
        element = _numba("np.numpy_support").from_dtype(value.dtype)
        return types.Array(element, value.ndim, _order(value), readonly=value.readonly)
    if isinstance(value, tuple):
        return types.BaseTuple.from_types([_numba_type(item, label) for item in value], type(value))
    if isinstance(value, int | float | complex | np.number | np.bool_ | enum.Enum):
        try:
            return _numba("typing.typeof").typeof(value)
        except ValueError as error:
            raise ValueError(f"{label}: {error}") from None
    raise TypeError(f"{label}: expected a device array, a number or a tuple of them, not {type(value).__name__}")


def _overload(kernel: Any, types: tuple[Any, ...]) -> Any:
    """The version of the kernel for these types."""
    if kernel._can_compile:
        return kernel.compile(types)
    signatures = [compiled.signature for compiled in kernel.overloads.values()]
    chosen = kernel.typingctx.resolve_overload(kernel.py_func, signatures, types, {})
    # If none fits, packing the arguments for the nearest one names the argument that is wrong.
    nearest = max(signatures, key=lambda each: sum(a == b for a, b in zip(each.args, types, strict=True)))
    return kernel.overloads[tuple((chosen or nearest).args)]


def _numba_form(type_: Any) -> Form:
    types = _numba("types")
    if isinstance(type_, types.Array) and isinstance(type_.dtype, types.Number | types.Boolean):
        return ("array", str(type_.dtype), type_.ndim, type_.layout, type_.mutable)
    if isinstance(type_, types.Number | types.Boolean):
        return ("parts" if isinstance(type_, types.Complex) else "scalar", str(type_))
    if isinstance(type_, types.CPointer):
        return ("scalar", "uint64")
    if isinstance(type_, types.EnumMember):
        return ("enum", _numba_form(type_.dtype))
    if isinstance(type_, types.BaseTuple):
        return ("tuple", [_numba_form(item) for item in type_])
    return ("unsupported", str(type_))
