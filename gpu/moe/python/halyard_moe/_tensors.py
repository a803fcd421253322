"""Between tensors and addresses."""

import ctypes
import math
from types import SimpleNamespace

import torch
from torch import Tensor

from ._library import Error

# A dispatch's tokens by row, its ranges, and its shape: the most tokens, hidden size and experts.
Handle = tuple[Tensor, Tensor, int, int, int]


def address(
    name: str, tensor: Tensor | None, device: torch.device, dtype: torch.dtype, *sizes: int | None
) -> int | None:
    """Where the tensor is, if it is what kernels expect. A size of None stands for any."""
    if tensor is None:
        return None
    fits = tensor.dim() == len(sizes) and all(
        size in (None, found) for size, found in zip(sizes, tensor.shape, strict=True)
    )
    if not (fits and tensor.dtype == dtype and tensor.device == device and tensor.is_contiguous()):
        shape = ", ".join("any" if size is None else str(size) for size in sizes)
        layout = "" if tensor.is_contiguous() else ", not contiguous"
        raise Error(
            f"`{name}` must be a contiguous {dtype} [{shape}] on {device}; it is {tensor.dtype} "
            f"{list(tensor.shape)} on {tensor.device}{layout}"
        )
    return int(tensor.data_ptr())


def new_routing(
    size: int, local: int, ranks: int, rows: int, on: torch.device
) -> tuple[Tensor, Tensor]:
    """The two public parts of a dispatch's routing, in one allocation with the rest."""
    routing = torch.empty(size // 8, dtype=torch.int64, device=on)
    sources = routing.view(torch.int32).as_strided((local, rows), (rows, 1), 2 * local * ranks)
    return sources, routing.as_strided((local, ranks), (ranks, 1))


def routing_address(handle: Handle, size: int, device: torch.device) -> int | None:
    ranges = handle[1]
    if ranges.storage_offset() != 0 or ranges.untyped_storage().nbytes() != size:
        raise Error("`handle` must be a dispatch's own; a copy of its tensors will not do")
    return address("handle[1]", ranges, device, torch.int64, None, None)


def view_bf16(start: int, sizes: tuple[int, ...], device: torch.device, owner: object) -> Tensor:
    """A tensor over memory that `owner` keeps."""
    if device.type == "cpu":
        memory = (ctypes.c_int16 * math.prod(sizes)).from_address(start)
        vars(memory)["owner"] = owner
        return torch.frombuffer(memory, dtype=torch.bfloat16).view(sizes)
    interface = {"version": 2, "typestr": "<i2", "shape": sizes, "data": (start, False)}
    lender = SimpleNamespace(__cuda_array_interface__=interface, owner=owner)
    return torch.as_tensor(lender, device=device).view(torch.bfloat16)
