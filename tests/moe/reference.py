"""Batches that every rank can make for all ranks, and what PyTorch says should become of them.

No check waits for the GPU: each adds to a count of failures there, which `Verdict.settle` reads.
"""

from dataclasses import dataclass

import torch

FORMATS = {
    "bf16": {"use_fp8": False},
    "fp8": {},
    "power_of_two": {"round_scale": True},
    "ue8m0": {"round_scale": True, "use_ue8m0": True},
}


@dataclass(frozen=True)
class Shape:
    tokens: int
    hidden: int
    experts: int
    top_k: int


DECODE = Shape(128, 7168, 256, 8)


def cast(x, form):
    """The FP8 channels of `x`, and their scales as floats."""
    groups = x.float().unflatten(-1, (-1, 128))
    peak = groups.abs().amax(-1, keepdim=True).clamp(1e-4)
    factor, scale = 448.0 / peak, peak * (1 / 448)
    if form != "fp8":
        mantissa, exponent = torch.frexp(scale)
        scale = ((exponent - (mantissa == 0.5).int() + 127) << 23).view(torch.float)
        factor = 1 / scale
    return (groups * factor).to(torch.float8_e4m3fn).flatten(-2), scale.squeeze(-1)


def float_scales(scales):
    if scales.dtype == torch.float:
        return scales
    words = scales.clone(memory_format=torch.contiguous_format)
    return (words.view(torch.uint8).int() << 23).view(torch.float)


def to_bf16(rows):
    if not isinstance(rows, tuple):
        return rows
    groups = rows[0].float().unflatten(-1, (-1, 128))
    return (groups * float_scales(rows[1]).unsqueeze(-1)).flatten(-2).bfloat16()


def expert(rows, ids):
    """Each expert multiplies by a number of its own. `ids` lacks only the last dimension."""
    return rows * ((ids * 37 % 251 - 125.5) / 64).bfloat16().unsqueeze(-1)


class Verdict:
    def __init__(self):
        self.failures = {}

    def expect(self, what, holds):
        self.failures[what] = self.failures.get(what, 0) + (~holds).sum()

    def settle(self):
        counts = {what: int(count) for what, count in self.failures.items()}
        self.failures.clear()
        assert not any(counts.values()), f"wrong values: {counts}"


class Batch:
    """Every rank's tokens. By default each rank has a different number, and a tenth of ids are -1."""

    def __init__(self, buffer, shape, seed, form="fp8", sizes=None):
        self.buffer, self.shape, self.form = buffer, shape, form
        ranks, on, most = buffer.group_size, buffer.device, shape.tokens
        generator = torch.Generator(on).manual_seed(seed)

        def random(draw, last):
            return draw((ranks, most, last), generator=generator, device=on)

        self.sizes = sizes or [most - (seed + 1) * rank % (most + 1) for rank in range(ranks)]
        # Sizes spread over many octaves, which reaches FP8's subnormals and the least scale.
        spread = (random(torch.randn, shape.hidden) * 1.5 + random(torch.randn, 1) * 6).exp()
        self.x = (random(torch.randn, shape.hidden) * spread).bfloat16()
        self.ids = random(torch.rand, shape.experts).topk(shape.top_k).indices
        self.ids.masked_fill_(random(torch.rand, shape.top_k) < 0.1, -1)
        self.weights = random(torch.randn, shape.top_k)
        self.masked = []
        local = shape.experts // ranks
        self.experts = torch.arange(buffer.rank * local, (buffer.rank + 1) * local, device=on)

    def own(self, tensor):
        return tensor[self.buffer.rank, : self.sizes[self.buffer.rank]]

    def dispatch(self, **options):
        given = (self.own(self.x), self.own(self.ids), self.shape.tokens, self.shape.experts)
        results = self.buffer.low_latency_dispatch(*given, **FORMATS[self.form], **options)
        self.rows, self.counts, self.handle, *rest = results
        return rest

    def combine(self, zero_copy=False, **options):
        outputs = expert(to_bf16(self.rows), self.experts.unsqueeze(-1))
        if zero_copy:
            self.buffer.get_next_low_latency_combine_buffer(self.handle).copy_(outputs)
            outputs.zero_()
        given = (outputs, self.own(self.ids), self.own(self.weights), self.handle)
        self.sums, *rest = self.buffer.low_latency_combine(*given, zero_copy=zero_copy, **options)
        return rest

    def sent(self, x):
        return x if self.form == "bf16" else cast(x, self.form)

    def check_dispatch(self, verdict):
        chosen = (self.ids == self.experts.view(-1, 1, 1, 1)).any(-1)
        for rank, size in enumerate(self.sizes):
            chosen[:, rank, 0 if rank in self.masked else size :] = False
        by_rank, chosen = chosen.sum(-1), chosen.flatten(1)
        order = (~chosen).byte().argsort(stable=True)
        unused = ~chosen.gather(1, order)
        verdict.expect("counts", self.counts == by_rank.sum(-1))
        verdict.expect("ranges", self.handle[1] == ((by_rank.cumsum(-1) - by_rank) << 32) + by_rank)
        verdict.expect("sources", (self.handle[0] == order % self.shape.tokens) | unused)

        rows, sent = self.rows, self.sent(self.x.flatten(0, 1))
        if self.form != "bf16":
            (rows, scales), (sent, expected) = rows, sent
            assert scales.transpose(1, 2).is_contiguous()
            assert scales.dtype == (torch.int32 if self.form == "ue8m0" else torch.float)
            verdict.expect("scales", (float_scales(scales) == expected[order]).all(-1) | unused)
        assert rows.dtype == sent.dtype
        verdict.expect(
            "rows", (rows.view(torch.int64) == sent.view(torch.int64)[order]).all(-1) | unused
        )

    def check_combine(self, verdict):
        ids = self.own(self.ids)
        counted = (ids >= 0) & (ids < self.shape.experts)
        for rank in self.masked:
            counted &= ids // len(self.experts) != rank
        outputs = expert(to_bf16(self.sent(self.own(self.x))).unsqueeze(1), ids)
        terms = outputs.double() * (self.own(self.weights).double() * counted).unsqueeze(-1)
        exact = terms.sum(1)
        # One rounding to BF16, after a sum in float.
        allowed = exact.abs() * 2**-8 + terms.abs().sum(1) * 2**-20
        assert self.sums.shape == exact.shape and self.sums.dtype == torch.bfloat16
        verdict.expect("sums", (self.sums.double() - exact).abs() <= allowed)

    def check(self, verdict):
        self.check_dispatch(verdict)
        self.check_combine(verdict)

    def run(self, verdict, zero_copy=False):
        self.dispatch()
        self.combine(zero_copy)
        self.check(verdict)
