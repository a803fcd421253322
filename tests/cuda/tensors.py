"""PyTorch tensors through the C API, on two ranks of `halyard run`.

Rank 0 uses expandable segments and rank 1 the usual allocator, and each sends to the other.
"""

import ctypes as c
import importlib
import os

rank = int(os.environ["HALYARD_RANK"])
os.environ["PYTORCH_CUDA_ALLOC_CONF"] = f"expandable_segments:{rank == 0}"
torch = importlib.import_module("torch")
library = c.CDLL("libhalyard.so.0")
library.halyard_last_error.restype = c.c_char_p
FOREVER = c.c_int64(-1)


class Tag(c.Structure):
    _fields_ = (("low", c.c_uint64), ("high", c.c_uint32))


class Selector(c.Structure):
    _fields_ = (("size", c.c_size_t), ("tag", Tag), ("ignore", Tag), ("source", c.c_uint64))


def call(name, *arguments):
    status = getattr(library, "halyard_" + name)(*arguments)
    assert status == 0, library.halyard_last_error()


def made(kind, name, *arguments):
    value = kind()
    call(name, *arguments, c.byref(value))
    return value


def bytes_of(tensor):
    return c.c_void_p(tensor.data_ptr()), c.c_size_t(tensor.nbytes)


job = c.c_void_p()
call("job_join", c.byref(job), c.byref(c.c_size_t()), c.byref(c.c_size_t()))
thread_safe = (c.c_uint64 * 3)(24, 0, 1)
endpoint = made(c.c_void_p, "open", thread_safe)
Address = c.c_char * 64
addresses = (Address * 2)()
call("job_all_gather", job, made(Address, "address_of", endpoint, 0), c.c_size_t(64), addresses)
other = made(c.c_uint32, "add_peer", endpoint, addresses[1 - rank])
selector = c.byref(Selector(c.sizeof(Selector), Tag(), Tag(), other.value))

for count in (1, 1000, 300_001, 20_000_003, 9_000_000):
    model = torch.arange(count + 1, device="cuda", dtype=torch.int32)[1:]
    out, into = model * (rank + 2), torch.zeros(count + 3, device="cuda", dtype=torch.int32)[3:]
    torch.cuda.synchronize()
    request = made(c.c_uint64, "start_receive", endpoint, selector, *bytes_of(into), None)
    call("send", endpoint, other, Tag(), *bytes_of(out), 0)
    call("wait", endpoint, request, FOREVER, None)
    assert torch.equal(into, model * (3 - rank)), count
    del model, out, into
    torch.cuda.empty_cache()

# Kernels and messages take turns on one stream, and the host waits only at the end.
with torch.cuda.stream(torch.cuda.Stream()):
    value = torch.full((500_000,), rank, device="cuda")
    incoming = torch.zeros_like(value)
    # A kernel's first launch waits for the whole GPU, so it must not come behind a message.
    value.add_(incoming).add_(0)
    cuda_stream = c.c_void_p(torch.cuda.current_stream().cuda_stream)
    stream = made(c.c_void_p, "stream_open", endpoint, cuda_stream)
    for _ in range(10):
        sent = (other, Tag(), *bytes_of(value))
        call("stream_exchange", stream, *sent, selector, *bytes_of(incoming))
        value.add_(incoming).add_(1)
    torch.cuda.current_stream().synchronize()
    assert value.eq(3 * 2**9 - 1).all(), value
    call("stream_finish", stream, FOREVER)
    call("stream_close", stream)

assert made(c.c_uint64, "statistic", endpoint, b"cuda.ipc_bytes").value > 100_000_000
assert made(c.c_uint64, "statistic", endpoint, b"cuda.ipc_refused").value == 0
call("close", endpoint)
call("job_leave", job)
