"""A mixture-of-experts layer whose experts are spread over the ranks.

Run it with: torchrun --nproc-per-node 2 layer.py
"""

import os

import torch
from halyard_moe import Buffer
from torch import Tensor, distributed

MAX_TOKENS, HIDDEN, INNER, EXPERTS, TOP_K = 16, 256, 128, 8, 2


class Layer:
    def __init__(
        self, group: distributed.ProcessGroup, router: Tensor, up: Tensor, down: Tensor
    ) -> None:
        """`up` and `down` are the weights of this rank's experts."""
        self.router, self.up, self.down = router, up, down
        size = Buffer.get_low_latency_rdma_size_hint(MAX_TOKENS, HIDDEN, group.size(), EXPERTS)
        self.buffer = Buffer(group, 0, size, low_latency_mode=True, device=router.device)

    def route(self, x: Tensor) -> tuple[Tensor, Tensor]:
        weights, ids = (x @ self.router).float().softmax(-1).topk(TOP_K)
        return weights, ids

    def __call__(self, x: Tensor) -> Tensor:
        buffer = self.buffer
        weights, ids = self.route(x)
        received = buffer.low_latency_dispatch(x, ids, MAX_TOKENS, EXPERTS, use_fp8=False)
        rows, counts, handle, _, _ = received
        # A grouped GEMM would take `counts`, and skip the rows beyond them, which hold nothing.
        outputs = buffer.get_next_low_latency_combine_buffer(handle)
        torch.bmm(torch.relu(rows @ self.up), self.down, out=outputs)
        y, _, _ = buffer.low_latency_combine(outputs, ids, weights, handle, zero_copy=True)
        return y


def main() -> None:
    distributed.init_process_group("gloo")
    group, gpus = distributed.group.WORLD, torch.cuda.device_count()
    assert group is not None
    device = torch.device(f"cuda:{int(os.environ['LOCAL_RANK']) % gpus}" if gpus else "cpu")

    def random(*sizes: int) -> Tensor:
        return (torch.randn(sizes) / 16).to(device, torch.bfloat16)

    torch.manual_seed(0)
    router, up, down = (
        random(HIDDEN, EXPERTS),
        random(EXPERTS, HIDDEN, INNER),
        random(EXPERTS, INNER, HIDDEN),
    )
    layer = Layer(
        group, router, *(weights.chunk(group.size())[group.rank()] for weights in (up, down))
    )
    torch.manual_seed(group.rank())
    x = random(MAX_TOKENS, HIDDEN) * 16
    y = layer(x)

    weights, ids = layer.route(x)
    outputs = torch.relu(x[:, None, None] @ up[ids]) @ down[ids]
    expected = (outputs.squeeze(2) * weights.unsqueeze(2)).sum(1)
    torch.testing.assert_close(y.float(), expected, rtol=0.02, atol=0.02)
    layer.buffer.check()
    print(f"rank {group.rank()}: the layer agrees with one that holds every expert")
    layer.buffer.destroy()
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
