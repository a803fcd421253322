"""Times dispatch and combine on the direct route, beside a copy and the same job in PyTorch.

Start it with torchrun, under MPS: all ranks share GPU 0. Each figure is from a CUDA graph of many
calls, and is the slowest rank's. Every trial times every figure once, and ratios are within a trial.
"""

import argparse
from statistics import median

import torch
from halyard_moe import Buffer
from reference import DECODE, Batch, Verdict, cast, expert, to_bf16
from torch import distributed

# The calls of a graph take turns among so many batches, so that no input waits in the cache.
BATCHES, CALLS = 4, 100


def capture(call, calls):
    for index in range(BATCHES):
        call(index)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for index in range(calls):
            call(index % BATCHES)
    return graph, calls


def microseconds(graph, calls):
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    # The first replay hides the launch of the second, and brings the ranks into step.
    graph.replay()
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1000 / calls


class InPyTorch:
    """All ranks' work in one process, with no communication at all. The layouts are the same."""

    def __init__(self, batch):
        self.x, self.ids, self.weights = (
            it.flatten(0, 1) for it in (batch.x, batch.ids, batch.weights)
        )
        sizes = (DECODE.experts, len(self.x))
        self.rows = torch.empty((*sizes, DECODE.hidden), dtype=torch.float8_e4m3fn, device="cuda")
        self.scales = torch.empty(
            (sizes[0], DECODE.hidden // 128, sizes[1]), device="cuda"
        ).transpose(1, 2)
        self.dispatch()
        self.outputs = torch.zeros(self.rows.shape, dtype=torch.bfloat16, device="cuda")
        rows = (
            self.rows.view(torch.uint8)[self.ids, self.places].view(self.rows.dtype),
            self.scales[self.ids, self.places],
        )
        self.outputs[self.ids, self.places] = expert(to_bf16(rows), self.ids)

    def dispatch(self):
        channels, scales = cast(self.x, "fp8")
        chosen = torch.zeros((DECODE.experts, len(self.x)), dtype=torch.int32, device="cuda")
        running = chosen.scatter_(0, self.ids.T, 1).cumsum(1)
        self.counts, self.places = running[:, -1], running.T.gather(1, self.ids) - 1
        # Wide elements make PyTorch's indexing several times faster.
        self.rows.view(torch.complex128)[self.ids, self.places] = channels.view(
            torch.complex128
        ).unsqueeze(1)
        self.scales[self.ids, self.places] = scales.unsqueeze(1)

    def combine(self):
        rows = self.outputs.flatten(0, 1).index_select(
            0, (self.ids * len(self.x) + self.places).flatten()
        )
        return torch.bmm(
            self.weights.bfloat16().unsqueeze(1), rows.unflatten(0, self.ids.shape)
        ).squeeze(1)


def halyard_graphs(buffer, batches):
    verdict, outputs = Verdict(), []
    for batch in batches:
        batch.dispatch()
        outputs.append(expert(to_bf16(batch.rows), batch.experts.unsqueeze(-1)))

    def combine(index, zero_copy):
        batch = batches[index]
        x = (
            buffer.get_next_low_latency_combine_buffer(batch.handle)
            if zero_copy
            else outputs[index]
        )
        given = (x, batch.own(batch.ids), batch.own(batch.weights), batch.handle)
        batch.sums = buffer.low_latency_combine(*given, zero_copy=zero_copy)[0]

    def timed_and_checked(call, check):
        graph = capture(call, CALLS)
        graph[0].replay()
        check(batches[-1], verdict)
        return graph

    graphs = {
        "dispatch": timed_and_checked(
            lambda index: batches[index].dispatch(), Batch.check_dispatch
        ),
        "combine, copying": timed_and_checked(
            lambda index: combine(index, False), Batch.check_combine
        ),
    }
    # Only the last batch's sums mean anything, since no expert runs between these calls.
    buffer.get_next_low_latency_combine_buffer(batches[-1].handle).copy_(outputs[-1])
    graphs["combine, zero-copy"] = timed_and_checked(
        lambda index: combine(index, True), Batch.check_combine
    )
    verdict.settle()
    return graphs, outputs


def report(trials, ranks, copied):
    for trial in trials:
        trial["copy"] = min(trial["copy"], trial["copy by a kernel"])
    tokens, rows = ranks * DECODE.tokens, ranks * DECODE.tokens * DECODE.top_k
    least_bytes = {
        "dispatch": DECODE.hidden * (2 * tokens + rows * (1 + 4 / 128)),
        "combine": DECODE.hidden * 2 * (tokens + rows),
    }
    print(
        f"{torch.cuda.get_device_name()}, {ranks} ranks, {DECODE}, medians of {len(trials)} trials"
    )
    print(
        f"a copy reads and writes {median(copied / trial['copy'] for trial in trials) / 1e3:.0f} GB/s"
    )
    print(f"{'':24}{'us':>7}{'MB':>7}{'x least':>9}{'PyTorch us':>12}{'x faster':>10}")
    for name in trials[0]:
        if (job := name.split(",")[0]) in least_bytes:
            figures = [
                (
                    it[name],
                    it[name] / (it["copy"] * least_bytes[job] / copied),
                    it[f"PyTorch {job}"],
                )
                for it in trials
            ]
            own, over, theirs = map(median, zip(*figures, strict=True))
            faster = median(theirs / own for own, _, theirs in figures)
            print(
                f"{name:24}{own:7.1f}{least_bytes[job] / 1e6:7.1f}{over:9.2f}{theirs:12.1f}{faster:10.2f}"
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=11)
    options = parser.parse_args()
    distributed.init_process_group("gloo")
    group = distributed.group.WORLD
    ranks = group.size()
    size = Buffer.get_low_latency_rdma_size_hint(
        DECODE.tokens, DECODE.hidden, ranks, DECODE.experts
    )
    buffer = Buffer(group, 0, size, True, settings={"HALYARD_DEVICE_ROUTES": "direct"})
    batches = [
        Batch(buffer, DECODE, seed, sizes=[DECODE.tokens] * ranks) for seed in range(BATCHES)
    ]
    for seed, batch in enumerate(batches):
        generator = torch.Generator("cuda").manual_seed(seed)
        scores = torch.rand(
            (ranks, DECODE.tokens, DECODE.experts), generator=generator, device="cuda"
        )
        batch.ids = scores.topk(DECODE.top_k).indices
    graphs, _outputs = halyard_graphs(buffer, batches)

    alone, copied = {}, 2 << 30
    if group.rank() == 0:
        source, target = torch.randn((2, copied // 8), device="cuda")
        peer = InPyTorch(batches[-1])
        ours, theirs = batches[-1].sums.double(), peer.combine()[: DECODE.tokens].double()
        errors = (ours - theirs).norm(dim=1) / ours.norm(dim=1)
        assert errors.median() < 0.01, "PyTorch's job is another"
        alone = {
            "copy": capture(lambda _: target.copy_(source), 4),
            "copy by a kernel": capture(lambda _: torch.neg(source, out=target), 4),
            "PyTorch dispatch": capture(lambda _: peer.dispatch(), 20),
            "PyTorch combine": capture(lambda _: peer.combine(), 20),
        }

    trials = []
    for _ in range(options.trials):
        trial = {name: microseconds(*graph) for name, graph in alone.items()}
        for name, graph in graphs.items():
            distributed.barrier()
            slowest = torch.tensor(microseconds(*graph))
            distributed.all_reduce(slowest, distributed.ReduceOp.MAX)
            trial[name] = slowest.item()
        trials.append(trial)
    buffer.check()
    if group.rank() == 0:
        report(trials, ranks, copied)
    buffer.destroy()
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
