"""The buffer, whose names, arguments and layouts are those of DeepEP V1's low-latency mode."""

import math
import os
import weakref
from collections.abc import Callable, Mapping
from ctypes import byref, c_uint32, c_uint64, c_void_p, sizeof
from typing import Any

import torch
from torch import Tensor, distributed

from . import _library as c
from ._library import Error, Shape
from ._streams import EventOverlap, Streams
from ._tensors import Handle, address, new_routing, routing_address, view_bf16

Hook = Callable[[], None]


class _Lease:
    """Keeps the buffer's memory from being freed while a tensor or the buffer refers to it."""


class Buffer:
    """One rank's side of dispatch and combine.

    All ranks make the same calls in the same order. After a fault in a
    kernel, such as a rank that did not answer, calls raise `Error` until the fault is cleared.
    """

    num_sms = 20  # Only DeepEP's other mode has a use for it.

    def __init__(
        self,
        group: distributed.ProcessGroup | None,
        num_nvl_bytes: int = 0,
        num_rdma_bytes: int = 0,
        low_latency_mode: bool = False,
        num_qps_per_rank: int = 24,
        allow_nvlink_for_low_latency_mode: bool = True,
        allow_mnnvl: bool = False,
        explicitly_destroy: bool = False,
        enable_shrink: bool = False,
        comm: Any = None,
        *,
        use_fabric: bool = False,
        device: torch.device | str = "cuda",
        settings: Mapping[str, str] | None = None,
    ) -> None:
        """Collective over `group`, or else over the mpi4py communicator `comm`.

        `num_rdma_bytes` is from `get_low_latency_rdma_size_hint`. `settings` override HALYARD_*
        variables. On the `device` "cpu", the same kernels run on the calling thread, for tests.
        """
        if not low_latency_mode or num_rdma_bytes <= 0:
            raise Error("only low_latency_mode=True is offered, with num_rdma_bytes from the hint")
        if group is None and comm is None:
            raise Error("a buffer needs `group` or `comm`")
        self.group = comm if group is None else group
        self.rank: int = comm.Get_rank() if group is None else group.rank()
        self.group_size: int = comm.Get_size() if group is None else group.size()
        self.num_nvl_bytes, self.num_rdma_bytes = num_nvl_bytes, num_rdma_bytes
        self.low_latency_mode = low_latency_mode
        self.explicitly_destroy, self.enable_shrink = explicitly_destroy, enable_shrink
        self.device = torch.empty(0, device=device).device

        def all_gather(mine: bytes) -> list[bytes]:
            if group is None:
                return list(comm.allgather(mine))
            parts = [b""] * self.group_size
            distributed.all_gather_object(parts, mine, group)
            return parts

        routes = (
            {} if allow_nvlink_for_low_latency_mode else {"HALYARD_DEVICE_ROUTES": "mlx5,proxy"}
        )
        texts = [f"{name}={value}" for name, value in {**routes, **(settings or {})}.items()]
        gpu = self.device.index if self.device.type == "cuda" else c.CPU
        # First, since making a stream can wait for a kernel that waits for a peer.
        self._streams = Streams(self.device)
        self._native = c.Native(
            (self.rank, self.group_size), gpu, num_rdma_bytes, texts, all_gather
        )
        # The first launch of any of PyTorch's kernels loads it, which waits for running kernels and
        # meanwhile holds up the proxy's copies. So none may follow a kernel that waits for the proxy.
        by_proxy = any(self.route(rank) == "proxy" for rank in range(self.group_size))
        lazy = os.environ.get("CUDA_MODULE_LOADING") != "EAGER"
        self._streams.blocking = gpu != c.CPU and by_proxy and lazy
        self._lease = _Lease()
        self._close = weakref.finalize(self._lease, self._native.close)
        if explicitly_destroy:
            self._close.detach()
        self._outputs: dict[tuple[int, ...], Tensor] = {}

    def destroy(self) -> None:
        """Collective. Waits for the GPU, and frees the buffer."""
        self._close.detach()
        self._outputs.clear()
        self._native.close()

    @staticmethod
    def get_low_latency_rdma_size_hint(
        num_max_dispatch_tokens_per_rank: int, hidden: int, num_ranks: int, num_experts: int
    ) -> int:
        """The `num_rdma_bytes` that serve this shape, in any format and with any top-k."""
        return c.sizes(Shape.of(num_max_dispatch_tokens_per_rank, hidden, num_experts), num_ranks)[
            0
        ]

    @staticmethod
    def set_num_sms(new_num_sms: int) -> None:
        """It has no effect on these kernels."""
        Buffer.num_sms = new_num_sms

    def get_comm_stream(self) -> torch.cuda.Stream | None:
        """The stream of calls made with `async_finish`."""
        return self._streams.side

    def clean_low_latency_buffer(
        self, num_max_dispatch_tokens_per_rank: int, hidden: int, num_experts: int
    ) -> None:
        """This buffer never needs cleaning, so it only checks for a fault."""
        self.check()

    def low_latency_dispatch(
        self,
        x: Tensor,
        topk_idx: Tensor,
        num_max_dispatch_tokens_per_rank: int,
        num_experts: int,
        cumulative_local_expert_recv_stats: Tensor | None = None,
        dispatch_wait_recv_cost_stats: Tensor | None = None,
        use_fp8: bool = True,
        round_scale: bool = False,
        use_ue8m0: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
    ) -> tuple[Tensor | tuple[Tensor, Tensor], Tensor, Handle, EventOverlap, Hook | None]:
        """Sends the BF16 tokens `x`, [tokens, hidden], to the experts `topk_idx`, [tokens, top-k].

        Returns the rows, [local experts, ranks * most tokens, hidden], with their column-major scales
        in FP8; each expert's count of rows; a handle for the combine; an event; and a hook.
        """
        on, ranks = self.device, self.group_size
        call = c.Dispatch(sizeof(c.Dispatch))
        call.input = address("x", x, on, torch.bfloat16, None, None)
        call.tokens, hidden = x.shape
        call.ids = address("topk_idx", topk_idx, on, torch.int64, len(x), None)
        call.top_k = topk_idx.size(1)
        sizes = (num_max_dispatch_tokens_per_rank, hidden, num_experts)
        call.shape = Shape.of(*sizes)
        routing_bytes = c.sizes(call.shape, ranks)[1]
        local, rows = num_experts // ranks, ranks * num_max_dispatch_tokens_per_rank
        totals, waits = cumulative_local_expert_recv_stats, dispatch_wait_recv_cost_stats
        call.totals = address("cumulative_local_expert_recv_stats", totals, on, torch.int32, local)
        call.waits = address("dispatch_wait_recv_cost_stats", waits, on, torch.int64, ranks)
        if use_fp8 and use_ue8m0 and not round_scale:
            raise Error("use_ue8m0 needs round_scale")

        dtype = torch.float8_e4m3fn if use_fp8 else torch.bfloat16
        output = torch.empty((local, rows, hidden), dtype=dtype, device=on)
        counts = torch.empty(local, dtype=torch.int32, device=on)
        sources, ranges = new_routing(routing_bytes, local, ranks, rows, on)
        call.output, call.counts, call.routing = (it.data_ptr() for it in (output, counts, ranges))
        received: Tensor | tuple[Tensor, Tensor] = output
        if use_fp8:
            call.format = c.FP8_UE8M0 if use_ue8m0 else c.FP8_POWER_OF_TWO if round_scale else c.FP8
            dtype, words = (
                (torch.int32, hidden // 512) if use_ue8m0 else (torch.float, hidden // 128)
            )
            scales = torch.empty((local, words, rows), dtype=dtype, device=on)
            call.scales, received = scales.data_ptr(), (output, scales.transpose(1, 2))

        used = (x, topk_idx, received, counts, ranges, totals, waits)
        event, hook = self._launch("dispatch", call, async_finish, return_recv_hook, used)
        return received, counts, (sources, ranges, *sizes), event, hook

    def get_next_low_latency_combine_buffer(self, handle: Handle) -> Tensor:
        """Where the experts write their outputs for a combine with `zero_copy`. Ask before each."""
        start = self._claim_outputs(handle)
        key = (start, *self._output_sizes(handle))
        if key not in self._outputs:
            self._outputs[key] = view_bf16(start, key[1:], self.device, self._lease)
        return self._outputs[key]

    def low_latency_combine(
        self,
        x: Tensor,
        topk_idx: Tensor,
        topk_weights: Tensor,
        handle: Handle,
        use_logfmt: bool = False,
        zero_copy: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        out: Tensor | None = None,
        combine_wait_recv_cost_stats: Tensor | None = None,
    ) -> tuple[Tensor, EventOverlap, Hook | None]:
        """Returns the experts' BF16 outputs `x` to their tokens, and sums them with `topk_weights`.

        Returns the sums, BF16 [tokens, hidden]; an event; and a hook. Outputs always travel in BF16,
        so `use_logfmt` changes nothing.
        """
        on, hidden, waits = self.device, handle[3], combine_wait_recv_cost_stats
        call = c.Combine(sizeof(c.Combine), Shape.of(*handle[2:]))
        call.routing = routing_address(handle, c.sizes(call.shape, self.group_size)[1], on)
        call.input = address("x", x, on, torch.bfloat16, *self._output_sizes(handle))
        call.ids = address("topk_idx", topk_idx, on, torch.int64, None, None)
        call.tokens, call.top_k = topk_idx.shape
        call.weights = address("topk_weights", topk_weights, on, torch.float, *topk_idx.shape)
        call.waits = address(
            "combine_wait_recv_cost_stats", waits, on, torch.int64, self.group_size
        )
        if out is None:
            out = torch.empty((call.tokens, hidden), dtype=torch.bfloat16, device=on)
        call.output = address("out", out, on, torch.bfloat16, call.tokens, hidden)
        if zero_copy:
            call.input = self._claim_outputs(handle)
        used = (x, topk_idx, topk_weights, handle, out, waits)
        return out, *self._launch("combine", call, async_finish, return_recv_hook, used)

    def low_latency_update_mask_buffer(self, rank_to_mask: int, mask: bool = False) -> None:
        """Masks or unmasks a rank. Masking the rank that a fault names clears the fault."""
        if not 0 <= rank_to_mask < self.group_size:
            raise Error(f"there is no rank {rank_to_mask} of {self.group_size}")
        self._native.call("mask", rank_to_mask, mask, self._streams.current())

    def low_latency_query_mask_buffer(self, mask_status: Tensor) -> None:
        """Writes 1 for each masked rank, and 0 for each other."""
        masks = address("mask_status", mask_status, self.device, torch.int32, self.group_size)
        self._native.call("read_masks", masks, self._streams.current())

    def low_latency_clean_mask_buffer(self) -> None:
        """Unmasks every rank. One that has missed calls needs `reset` instead."""
        self._native.call("mask", c.ALL_RANKS, False, self._streams.current())

    def set_timeout(self, seconds: float) -> None:
        """How long kernels wait for a rank, also those that are running or in a graph."""
        if not seconds >= 0:
            raise Error(f"a timeout cannot be {seconds}")
        self._native.call("set_timeout", -1 if seconds > 9e9 else math.ceil(seconds * 1e9))

    def check(self) -> None:
        """Raises the first fault of the kernels that have run so far, without waiting for the GPU."""
        self._native.call("check", None)

    def clear_fault(self) -> None:
        """Forgets the fault. Masks stay as they are."""
        self._native.call("clear_fault")

    def reset(self) -> None:
        """Collective, masked ranks included. Puts all ranks back in step, with no fault or mask."""
        self._native.call("reset")

    def route(self, rank: int) -> str:
        """How this rank reaches `rank`: "direct", "proxy" or "mlx5"."""
        route = c_uint32()
        self._native.call("route", rank, byref(route))
        return c.ROUTES[route.value]

    def _output_sizes(self, handle: Handle) -> tuple[int, int, int]:
        max_tokens, hidden, experts = handle[2:]
        return experts // self.group_size, self.group_size * max_tokens, hidden

    def _claim_outputs(self, handle: Handle) -> int:
        start = c_void_p()
        self._native.call("outputs", Shape.of(*handle[2:]), self._streams.current(), byref(start))
        self._streams.settle()
        return start.value or 0

    def _launch(
        self, name: str, call: c.Dispatch | c.Combine, aside: bool, split: bool, used: object
    ) -> tuple[EventOverlap, Hook | None]:
        if aside and split:
            raise Error("async_finish and return_recv_hook exclude each other")
        pending = c_uint64()

        def send(stream: int) -> None:
            self._native.call(name, byref(call), stream, byref(pending) if split else None)

        event = self._streams.run(send, aside, used)
        if not split:
            return event, None
        # The caller may drop what only the receive half still needs.
        held = [used]

        def receive() -> None:
            self._streams.run(
                lambda stream: self._native.call("receive", pending, stream), False, None
            )
            held.clear()

        return event, receive
