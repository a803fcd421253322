"""The tests of the Python package, on a GPU or, with --device cpu, without. Start it with torchrun.

Each job is ROUTE:RANKS, or ROUTE:RANKS:CASE,CASE, and runs on the first RANKS ranks.
"""

import argparse
import os
import signal
import time
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import halyard_moe
import torch
from halyard_moe import Buffer
from reference import DECODE, FORMATS, Batch, Shape, Verdict
from torch import distributed

SMALL = Shape(13, 1536, 24, 5)
CASES = {}


def case(needs_gpu=False, on_request=False):
    def register(function):
        CASES[function.__name__] = (function, needs_gpu, on_request)
        return function

    return register


class Rig(Verdict):
    def __init__(self, group, route, options):
        super().__init__()
        self.group, self.route, self.options = group, route, options
        self.rank, self.ranks, self.last = group.rank(), group.size(), group.size() - 1
        self.buffer = self.open(Shape(80, 1536, 48, 16))

    def open(self, shape, route=None):
        route = route or self.route
        routes = {"tcp": "proxy", "mixed": "proxy" if self.rank == self.last else "direct,proxy"}
        settings = {"HALYARD_DEVICE_ROUTES": routes.get(route, route)}
        if route == "tcp":
            settings |= {"HALYARD_BACKENDS": "self,tcp", "HALYARD_TCP_INTERFACES": "lo"}
        size = Buffer.get_low_latency_rdma_size_hint(
            shape.tokens, shape.hidden, self.ranks, shape.experts
        )
        buffer = Buffer(
            self.group,
            0,
            size,
            True,
            explicitly_destroy=True,
            device=self.options.device,
            settings=settings,
        )
        assert self.rank == self.last or buffer.route(self.last) == (
            "proxy" if route in routes else route
        )
        # The model of a ConnectX copies from a host thread, as the proxy does.
        buffer._streams.blocking |= route == "mlx5" and self.options.device == "cuda"
        return buffer

    def batch(self, seed, form="fp8", sizes=None, shape=SMALL):
        return Batch(self.buffer, shape, seed, form, sizes)

    def finish(self):
        if self.buffer.device.type == "cuda":
            torch.cuda.synchronize()

    def capture(self, graph):
        # The model's thread makes calls that a capture in the global mode forbids.
        mode = "thread_local" if self.route == "mlx5" else "global"
        return torch.cuda.graph(graph, capture_error_mode=mode)

    def replay(self, graph):
        graph.replay()
        # A launch that waits inside the driver would hold up the host thread that moves the bytes.
        if self.route != "direct":
            self.finish()

    def meet(self):
        self.finish()
        distributed.barrier(self.group)

    def masks(self):
        masks = torch.empty(self.ranks, dtype=torch.int32, device=self.buffer.device)
        self.buffer.low_latency_query_mask_buffer(masks)
        return masks.nonzero().flatten().tolist()

    @contextmanager
    def impatient(self):
        self.buffer.set_timeout(0.5 if self.buffer.device.type == "cuda" else 2)
        yield
        self.finish()
        self.buffer.set_timeout(30)


@contextmanager
def raises(text, rank=None):
    try:
        yield
    except halyard_moe.Error as error:
        assert text in str(error) and error.rank == rank, (error, error.rank)
    else:
        raise AssertionError(f"nothing raised {text!r}")


def fault(rig):
    rig.finish()
    try:
        rig.buffer.check()
    except halyard_moe.Error as error:
        return error
    raise AssertionError("there is no fault")


@case()
def formats(rig):
    for seed, form in enumerate(FORMATS):
        rig.batch(seed, form).run(rig, zero_copy=seed % 2 == 1)


@case()
def shapes(rig):
    for shape in [Shape(1, 128, rig.ranks, 1), Shape(70, 1152, 48, 16), Shape(3, 384, 1200, 9)]:
        for form in ["bf16", "fp8"]:
            rig.batch(3, form, shape=shape).run(rig)


@case()
def large_shapes(rig):
    """The rolls take two passes, and then a row takes several bulk copies."""
    for shape in [Shape(40, 128, 2112, 3), Shape(3, 16512, 24, 2)]:
        buffer = rig.open(shape)
        for form in ["bf16", "fp8"]:
            Batch(buffer, shape, 1, form).run(rig)
        rig.meet()
        buffer.check()
        buffer.destroy()


@case(needs_gpu=True)
def decode_shape(rig):
    buffer = rig.open(DECODE)
    for seed, form in enumerate(FORMATS):
        Batch(buffer, DECODE, seed, form, [DECODE.tokens] * rig.ranks).run(
            rig, zero_copy=seed % 2 == 1
        )
    rig.settle()
    buffer.check()
    rig.meet()
    buffer.destroy()


@case()
def edges(rig):
    full = [SMALL.tokens] * rig.ranks
    for sizes in [[0] * rig.ranks, [0, *full[1:]]]:
        rig.batch(1, sizes=sizes).run(rig)
    # No expert; one expert for all; and that one named in every slot.
    for first, rest in [(-1, -1), (SMALL.experts - 1, -1), (7, 7)]:
        batch = rig.batch(2, sizes=full)
        batch.ids[..., 0], batch.ids[..., 1:] = first, rest
        batch.run(rig)
    batch = rig.batch(3)
    batch.x[:, ::2] = 0
    batch.dispatch()
    batch.check_dispatch(rig)
    batch.ids[..., 1] = -1
    batch.combine()
    batch.check_combine(rig)


@case()
def some_ranks_copy(rig):
    for seed in range(4):
        rig.batch(seed).run(rig, zero_copy=(rig.rank + seed) % 2 == 0)


@case()
def rounds(rig):
    for seed in range(rig.options.rounds):
        rig.batch(seed, list(FORMATS)[seed % 4]).run(rig, zero_copy=seed % 3 == 0)


@case(needs_gpu=True)
def rounds_with_nothing_between(rig):
    """One graph holds the calls alone, so a fast rank is as far ahead as the protocol lets it be."""
    batches = [rig.batch(seed, "bf16") for seed in range(rig.options.rounds)]
    graph = torch.cuda.CUDAGraph()
    with rig.capture(graph):
        for batch in batches:
            batch.dispatch()
        for seed, batch in enumerate(batches):
            batch.combine(zero_copy=seed % 2 == 0)
    rig.meet()
    rig.replay(graph)
    for batch in batches:
        batch.check(rig)


@case()
def two_batches_in_flight(rig):
    one, other = rig.batch(0), rig.batch(1, "bf16")
    hooks = {batch: batch.dispatch(return_recv_hook=True)[1] for batch in (one, other)}
    with raises("in flight"):
        rig.batch(2).dispatch()
    for seed in range(2, 12):
        for batch in (one, other):
            hooks.pop(batch)()
            hooks[batch] = batch.combine(seed % 2 == 0, return_recv_hook=True)[1]
        following = [rig.batch(seed), rig.batch(seed + 20, "ue8m0")]
        for batch, after in zip((one, other), following, strict=True):
            hooks.pop(batch)()
            hooks[after] = after.dispatch(return_recv_hook=True)[1]
            batch.check(rig)
        one, other = following
    for batch, hook in hooks.items():
        hook()
        batch.check_dispatch(rig)
    with raises("not in flight"):
        hook()


@case()
def events_and_statistics(rig):
    batch, on = rig.batch(4), rig.buffer.device
    totals = torch.ones(len(batch.experts), dtype=torch.int32, device=on)
    out = torch.empty_like(batch.own(batch.x))
    batch.dispatch(cumulative_local_expert_recv_stats=totals, async_finish=True)
    batch.dispatch(cumulative_local_expert_recv_stats=totals, async_finish=True)[
        0
    ].current_stream_wait()
    with batch.combine(async_finish=True, out=out)[0]:
        assert batch.sums is out
    batch.check(rig)
    rig.expect("totals", totals == 1 + 2 * batch.counts)


@case()
def late_rank(rig):
    batch = rig.batch(5)
    waits = torch.zeros(2, rig.ranks, dtype=torch.int64, device=rig.buffer.device)
    for half, name in enumerate(["dispatch", "combine"]):
        rig.meet()
        time.sleep(0.3 * (rig.rank == rig.last))
        getattr(batch, name)(**{f"{name}_wait_recv_cost_stats": waits[half]})
    batch.check(rig)
    rig.expect("waits", (waits[:, rig.last] > 0) == (rig.rank != rig.last))


@case(on_request=True)
def crowded_gpu(rig):
    """Rank 0 has a buffer of its own, whose grids do not fit beside the ranks that wait for it."""
    batch = rig.batch(5)
    if rig.rank == 0:
        comm = SimpleNamespace(Get_rank=lambda: 0, Get_size=lambda: 1, allgather=lambda it: [it])
        size = Buffer.get_low_latency_rdma_size_hint(SMALL.tokens, SMALL.hidden, 1, SMALL.experts)
        alone = Buffer(None, 0, size, True, comm=comm, device=rig.options.device)
    rig.meet()
    if rig.rank == 0:
        time.sleep(0.1)
        Batch(alone, SMALL, 1).run(rig)
        rig.finish()
        alone.check()
    batch.run(rig)
    rig.meet()


@case()
def same_as_direct(rig):
    direct = rig.open(SMALL, "direct")
    for seed, form in enumerate(FORMATS):
        batches = [Batch(buffer, SMALL, seed, form) for buffer in (rig.buffer, direct)]
        for batch in batches:
            batch.run(rig)
        rig.expect("equal sums", batches[0].sums == batches[1].sums)
    rig.meet()
    direct.destroy()


def go_on_without_last(rig, why, rounds=3):
    """The others lose the last rank in a dispatch, and then do without it."""
    batch = rig.batch(6)
    batch.masked = [rig.last]
    _, hook = batch.dispatch(return_recv_hook=True)
    # A death ends the wait by itself, however long the process takes to go.
    with nullcontext() if why == "had died" else rig.impatient():
        hook()
    for call in [batch.combine, batch.dispatch, rig.buffer.check]:
        with raises(f"in a dispatch, rank {rig.last} {why}", rig.last):
            call()
    assert rig.masks() == [rig.last]
    rig.buffer.low_latency_update_mask_buffer(rig.last, True)
    batch.combine()
    batch.check(rig)
    for seed in range(rounds):
        batch = rig.batch(seed)
        batch.masked = [rig.last]
        batch.run(rig)


@case()
def silent_rank(rig):
    rig.meet()
    if rig.rank != rig.last:
        go_on_without_last(rig, "did not answer")
    rig.meet()
    if rig.rank == rig.last and rig.route == "direct":
        # The tokens that it would have got are long gone, and it must not take others for them.
        rig.batch(6).dispatch()
        assert "at another call" in str(fault(rig))
    rig.buffer.reset()
    rig.batch(7).run(rig)


@case()
def rank_that_packs_and_does_not_answer(rig):
    """Its tokens are there to be loaded, and must not be among the rows."""
    batch = rig.batch(6, sizes=[SMALL.tokens] * rig.ranks)
    batch.masked = {0: [rig.last], rig.last: [0]}.get(rig.rank, [])
    if rig.rank == rig.last:
        rig.buffer.low_latency_update_mask_buffer(0, True)
    rig.meet()
    with rig.impatient():
        batch.dispatch()
    assert rig.masks() == batch.masked
    batch.check_dispatch(rig)
    rig.buffer.reset()


@case()
def masked_rank_that_wakes(rig):
    """Its late combine leaves the others' later one alone."""
    for zero_copy in [False, True]:
        early, later = rig.batch(1), rig.batch(2)
        early.dispatch()
        if rig.rank != rig.last:
            rig.buffer.low_latency_update_mask_buffer(rig.last, True)
            early.combine()
            later.masked = [rig.last]
            later.dispatch()
            _, hook = later.combine(return_recv_hook=True)
        rig.meet()
        if rig.rank == rig.last:
            with rig.impatient():
                early.combine(zero_copy)
        rig.meet()
        if rig.rank != rig.last:
            hook()
            later.check(rig)
            rig.finish()
            rig.buffer.check()
        rig.buffer.reset()


@case(needs_gpu=True)
def graph_replay(rig):
    batch, graph = rig.batch(0), torch.cuda.CUDAGraph()
    with rig.capture(graph):
        batch.dispatch(return_recv_hook=True)[1]()
        batch.combine(zero_copy=True, async_finish=True)[0].current_stream_wait()

    def replay(seed, masked):
        fresh, batch.masked = rig.batch(seed), masked
        for name in ["x", "ids", "weights"]:
            getattr(batch, name).copy_(getattr(fresh, name))
        # Rank 0 makes plain calls while the others replay.
        if rig.rank == 0 and seed == 1:
            fresh.sizes = batch.sizes
            return fresh.run(rig, zero_copy=True)
        rig.replay(graph)
        batch.check(rig)

    for seed in range(5):
        replay(seed, [])
    # The last rank and the others part for a round, and join again.
    apart = list(range(rig.last)) if rig.rank == rig.last else [rig.last]
    for rank in apart:
        rig.buffer.low_latency_update_mask_buffer(rank, True)
    replay(5, apart)
    rig.buffer.low_latency_clean_mask_buffer()
    replay(6, [])
    rig.meet()
    if rig.rank != rig.last:
        start = time.monotonic()
        with rig.impatient():
            for seed in range(7, 27):
                replay(seed, [rig.last])
        assert time.monotonic() - start < 8, "only the first replay should wait"
        with raises(f"rank {rig.last} did not answer", rig.last):
            batch.dispatch()
    rig.buffer.reset()
    replay(27, [])


@case()
def bad_ids(rig):
    for bad in [SMALL.experts, -2, (1 << 32) + 1, -(1 << 63)]:
        batch = rig.batch(8, sizes=[SMALL.tokens] * rig.ranks)
        batch.ids[:, 11, 2] = bad
        for call in [batch.dispatch, batch.combine]:
            call()
            rig.finish()
            with raises(f"token 11 has the id {bad}"):
                rig.buffer.check()
            rig.buffer.clear_fault()
        batch.check(rig)

    batch.ids[:, 11] = -1
    batch.dispatch()
    batch.ids[:, 11, 0] = 0
    batch.combine()
    rig.finish()
    with raises("no output of expert 0 for token 11"):
        rig.buffer.check()
    rig.buffer.clear_fault()
    rig.expect("zeroes", batch.sums[11] == 0)


@case()
def ranks_that_disagree(rig):
    batch = rig.batch(9, "bf16" if rig.rank == rig.last else "fp8")
    batch.masked = list(range(rig.last)) if rig.rank == rig.last else [rig.last]
    batch.dispatch()
    assert rig.masks() == batch.masked
    batch.check_dispatch(rig)
    if rig.rank != rig.last:
        with raises("at another call, shape or format", rig.last):
            rig.buffer.check()
    rig.buffer.reset()


@case()
def bad_arguments(rig):
    batch = rig.batch(0, sizes=[SMALL.tokens] * rig.ranks)
    x, ids, weights = batch.own(batch.x), batch.own(batch.ids), batch.own(batch.weights)
    dispatch, combine = rig.buffer.low_latency_dispatch, rig.buffer.low_latency_combine
    most, experts = SMALL.tokens, SMALL.experts
    for text, arguments, options in [
        ("the number of tokens is 13", (x, ids, most - 1, experts), {}),
        ("the number of experts is 25", (x, ids, most, 25), {}),
        ("cannot be", (x, ids, most + (1 << 32), experts), {}),
        ("`x` must be", (x.float(), ids, most, experts), {}),
        ("not contiguous", (x[:, :128], ids, most, experts), {}),
        ("the hidden size is 64", (x[:, :64].contiguous(), ids, most, experts), {}),
        ("`topk_idx` must be", (x, ids.int(), most, experts), {}),
        ("`topk_idx` must be", (x, ids[1:], most, experts), {}),
        ("top-k is 20", (x, ids.repeat(1, 4), most, experts), {}),
        ("needs round_scale", (x, ids, most, experts), {"use_ue8m0": True}),
        ("multiple of 512", (x[:, :640].contiguous(), ids, most, experts), FORMATS["ue8m0"]),
        (
            "exclude each other",
            (x, ids, most, experts),
            {"async_finish": True, "return_recv_hook": True},
        ),
        ("needs a buffer of", (x, ids, 1024, 240), {}),
    ]:
        with raises(text):
            dispatch(*arguments, **options)
    rows, _, handle, _, _ = dispatch(x, ids, most, experts, use_fp8=False)
    with raises("`x` must be"):
        combine(rows[1:], ids, weights, handle)
    with raises("`topk_weights` must be"):
        combine(rows, ids, weights[1:], handle)
    with raises("a dispatch's own"):
        combine(rows, ids, weights, (handle[0], handle[1].clone(), *handle[2:]))
    with raises("no rank -1"):
        rig.buffer.low_latency_update_mask_buffer(-1, True)
    # None of that has put the ranks out of step.
    batch.run(rig)


@case(on_request=True)
def two_silent_ranks(rig):
    """Each is named, one after the other."""
    rig.meet()
    if rig.rank < rig.last - 1:
        batch, named = rig.batch(6), []
        batch.masked = [rig.last - 1, rig.last]
        with rig.impatient():
            batch.dispatch()
        for _ in batch.masked:
            named.append(fault(rig).rank)
            rig.buffer.clear_fault()
            batch.combine()
        assert sorted(named) == batch.masked == rig.masks()
        batch.check(rig)
        rig.buffer.check()
    rig.meet()
    rig.buffer.reset()


@case(on_request=True)
def stopped_rank(rig):
    pids = [None] * rig.ranks
    distributed.all_gather_object(pids, os.getpid(), rig.group)
    others = distributed.new_group(range(rig.last), use_local_synchronization=True)
    if rig.rank == 0:
        os.kill(pids[-1], signal.SIGSTOP)
    if rig.rank != rig.last:
        try:
            distributed.barrier(others)
            go_on_without_last(rig, "did not answer", rounds=20)
            distributed.barrier(others)
        finally:
            os.kill(pids[-1], signal.SIGCONT)
    rig.meet()
    rig.buffer.reset()
    rig.batch(7).run(rig)


@case(on_request=True)
def dead_rank(rig):
    """It ends the job."""
    rig.meet()
    if rig.rank != rig.last:
        time.sleep(0.2)
        go_on_without_last(rig, "had died")
        rig.settle()
        rig.buffer.destroy()
    if rig.rank == 0:
        print(f"passed dead_rank on {rig.route}", flush=True)
    os._exit(0)


def run_job(job, options, groups):
    route, ranks, *named = job.split(":")
    if ranks not in groups:
        groups[ranks] = distributed.new_group(range(int(ranks)))
    if distributed.get_rank() >= int(ranks):
        return
    rig = Rig(groups[ranks], route, options)
    # The first call divides the buffer.
    rig.batch(0, shape=Shape(7, 1536, 48, 2)).run(rig)
    for name in named[0].split(",") if named else [name for name in CASES if not CASES[name][2]]:
        function, needs_gpu, _ = CASES[name]
        start, runs = time.monotonic(), not needs_gpu or options.device == "cuda"
        if runs:
            function(rig)
            rig.finish()
            rig.buffer.check()
            rig.settle()
            rig.meet()
        if rig.rank == 0:
            verdict = f"passed {name}" if runs else f"left out {name}, which needs a GPU,"
            print(
                f"{verdict} on {route} at {ranks} ranks in {time.monotonic() - start:.1f} s",
                flush=True,
            )
    rig.buffer.destroy()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--rounds", type=int, default=1000)
    parser.add_argument("jobs", nargs="+")
    options, groups = parser.parse_args(), {}
    distributed.init_process_group("gloo")
    if options.device == "cuda":
        torch.cuda.set_device(distributed.get_rank() % torch.cuda.device_count())
    for job in options.jobs:
        run_job(job, options, groups)
        distributed.barrier()
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
