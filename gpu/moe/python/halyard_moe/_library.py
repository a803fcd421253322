"""The C API of <halyard/moe.h>. It passes only addresses, so any build of PyTorch will do."""

import ctypes
from collections.abc import Callable, Sequence
from ctypes import POINTER, byref, c_char_p, c_int, c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from pathlib import Path
from typing import Any

BF16, FP8, FP8_POWER_OF_TWO, FP8_UE8M0 = range(4)
ROUTES = {1: "direct", 2: "proxy", 4: "mlx5"}
CPU = ALL_RANKS = -1


class Error(RuntimeError):
    """A bad argument, or a fault in an earlier call's kernels.

    `rank` is the rank that did not answer and is now masked, if that is the cause.
    """

    def __init__(self, message: str, rank: int | None = None) -> None:
        super().__init__(message)
        self.rank = rank


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class Shape(ctypes.Structure):
    _fields_ = _fields(c_uint32, "max_tokens hidden experts")

    @classmethod
    def of(cls, max_tokens: int, hidden: int, experts: int) -> "Shape":
        sizes = (max_tokens, hidden, experts)
        # ctypes would cut them to 32 bits in silence.
        if not all(0 <= size < 1 << 32 for size in sizes):
            raise Error(f"the tokens, hidden size and experts cannot be {sizes}")
        return cls(*sizes)


class Dispatch(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        ("shape", Shape),
        *_fields(c_uint32, "tokens top_k format"),
        *_fields(c_void_p, "input ids output scales counts routing totals waits"),
    )


class Combine(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        ("shape", Shape),
        *_fields(c_uint32, "tokens top_k reserved"),
        *_fields(c_void_p, "input ids weights routing output waits"),
    )


_AllGather = ctypes.CFUNCTYPE(c_int, c_void_p, c_void_p, c_void_p, c_size_t)


class _Options(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        ("settings", POINTER(c_char_p)),
        ("all_gather", _AllGather),
        ("argument", c_void_p),
        *_fields(c_int, "rank ranks gpu"),
        *_fields(c_uint32, "contexts signals counters"),
    )


_SIGNATURES: dict[str, list[Any]] = {
    "sizes": [Shape, c_int, c_void_p, c_void_p],
    "open": [c_void_p, c_void_p, c_size_t, c_void_p],
    "close": [c_void_p],
    "route": [c_void_p, c_int, c_void_p],
    "dispatch": [c_void_p] * 4,
    "combine": [c_void_p] * 4,
    "receive": [c_void_p, c_uint64, c_void_p],
    "outputs": [c_void_p, Shape, c_void_p, c_void_p],
    "check": [c_void_p] * 2,
    "clear_fault": [c_void_p],
    "mask": [c_void_p, c_int, c_int, c_void_p],
    "read_masks": [c_void_p] * 3,
    "set_timeout": [c_void_p, c_int64],
    "reset": [c_void_p],
}

_library = ctypes.CDLL(str(Path(__file__).parent / "lib" / "libhalyard_moe.so.0"))
_library.halyard_moe_last_error.restype = c_char_p
_functions = {name: _library[f"halyard_moe_{name}"] for name in _SIGNATURES}
for _name, _arguments in _SIGNATURES.items():
    _functions[_name].argtypes = _arguments


def _last_error() -> str:
    return str(_library.halyard_moe_last_error(), errors="replace")


def sizes(shape: Shape, ranks: int) -> tuple[int, int]:
    """The bytes of a buffer, and of a dispatch's routing."""
    buffer, routing = c_size_t(), c_size_t()
    if _functions["sizes"](shape, ranks, byref(buffer), byref(routing)):
        raise Error(_last_error())
    return buffer.value, routing.value


class Native:
    """An open halyard_moe_buffer."""

    def __init__(
        self,
        seat: tuple[int, int],
        gpu: int,
        size: int,
        settings: Sequence[str],
        all_gather: Callable[[bytes], list[bytes]],
    ) -> None:
        """`seat` is this rank, and how many there are."""
        raised: list[BaseException] = []

        def gather(_: int, mine: int, into: int, length: int) -> int:
            try:
                parts = b"".join(all_gather(ctypes.string_at(mine, length)))
                (ctypes.c_char * (length * seat[1])).from_address(into).raw = parts
            except BaseException as error:  # It cannot cross the library.
                raised.append(error)
            return len(raised)

        texts = (c_char_p * (len(settings) + 1))(*(text.encode() for text in settings))
        options = _Options(ctypes.sizeof(_Options), texts, _AllGather(gather), None, *seat, gpu)
        self._handle = c_void_p()
        if _functions["open"](byref(options), None, size, byref(self._handle)):
            raise raised[0] if raised else Error(_last_error())

    def call(self, name: str, *arguments: object) -> None:
        if _functions[name](self._handle, *arguments):
            message, rank = _last_error(), c_int(-1)
            _functions["check"](self._handle, byref(rank))
            raise Error(message, rank.value if rank.value >= 0 else None)

    def close(self) -> None:
        self.call("close")
