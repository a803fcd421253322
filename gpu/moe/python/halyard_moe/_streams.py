"""Which stream a call runs on, and the event that tells of its end."""

from collections.abc import Callable

import torch


class EventOverlap:
    """The end of a call made with `async_finish`. As a context, it is waited for on the way out."""

    def __init__(self, event: torch.cuda.Event | None = None, extra_tensors: object = None) -> None:
        self.event = event
        self.extra_tensors = extra_tensors

    def current_stream_wait(self) -> None:
        """Makes the current stream wait for the call."""
        if self.event is not None:
            self.event.wait()

    def __enter__(self) -> "EventOverlap":
        return self

    def __exit__(self, *exception: object) -> None:
        self.current_stream_wait()


class Streams:
    """Keeps a buffer's calls in order, when some run on a stream of their own."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.side = torch.cuda.Stream(device) if device.type == "cuda" else None
        # The end of the latest call on the side, and what it uses, which must not be freed before.
        self._unjoined: EventOverlap | None = None
        self._captured = False
        self.blocking = False

    def current(self) -> int:
        """The handle of the current stream, which now waits for the calls on the side."""
        if self.side is None:
            return 0
        # A graph cannot wait for work outside it, nor the reverse. PyTorch synchronises before it
        # captures, and a capture ends only when its streams are joined.
        if self._unjoined and self._captured == torch.cuda.is_current_stream_capturing():
            self._unjoined.current_stream_wait()
        self._unjoined = None
        return int(torch.cuda.current_stream(self._device).cuda_stream)

    def run(self, launch: Callable[[int], None], aside: bool, tensors: object) -> EventOverlap:
        """Launches on the current stream, or behind what is on it so far."""
        stream = self.current()
        if not aside or self.side is None:
            launch(stream)
            self.settle()
            return EventOverlap()
        self.side.wait_stream(torch.cuda.current_stream(self._device))
        try:
            launch(self.side.cuda_stream)
        finally:
            self._captured = torch.cuda.is_current_stream_capturing()
            self._unjoined = EventOverlap(self.side.record_event(), tensors)
        event = self._unjoined
        self.settle()
        return event

    def settle(self) -> None:
        """Waits for the calls so far, if `blocking` and they are not being captured."""
        if self.blocking and not torch.cuda.is_current_stream_capturing():
            self.current()
            torch.cuda.current_stream(self._device).synchronize()
