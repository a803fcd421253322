"""Expert-parallel dispatch and combine, with the low-latency interface of DeepEP V1.

Code that calls DeepEP needs only `import halyard_moe as deep_ep`.
"""

import torch

from ._buffer import Buffer
from ._library import Error
from ._streams import EventOverlap

topk_idx_t = torch.int64

__all__ = ["Buffer", "Error", "EventOverlap", "topk_idx_t"]
