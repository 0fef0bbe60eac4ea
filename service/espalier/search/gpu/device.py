"""Every call to torch.cuda that the search makes, and what stands in for each on CPU tensors."""

import gc
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache
from typing import TypeAlias
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from espalier.arrays import Ints

Launch: TypeAlias = Callable[[], Tensor]

_STREAMS = 32  # Of one priority. torch hands them out in turn.
_TURN_SECONDS = 1.0


class Recorder:
    """Makes graphs that share their working memory. Without CUDA, a replay just does the work again."""

    def capture(self, work: Launch) -> Launch:
        """What repeats `work`. Its result lasts until the next replay of any graph from this recorder."""
        return work


class Device:
    """CPU tensors, for Triton's interpreter. All work is done when its call returns."""

    def __init__(self, name: str) -> None:
        self.name = name
        # Held by the engine for a batch, and by any other thread for a capture or a replay.
        self.turn = threading.RLock()
        self.counts: Counter[str] = Counter()  # Its work, by metric. The totals rise across swaps too.
        self.fault: str | None = None  # Once it is set, only a new process can use the device.

    def current(self) -> AbstractContextManager[object]:
        """Within this, kernels are launched on this device."""
        return self.turn  # The interpreter keeps its state in globals.

    def background(self) -> AbstractContextManager[object]:
        """Within this, work does not hold up the engine's. It is all done on leaving."""
        return nullcontext()

    def pinned(self, size: int, dtype: torch.dtype) -> Tensor:
        return torch.empty(size, dtype=dtype)

    def send(self, words: Ints, target: Tensor) -> Tensor:
        """Queue a copy into `target`. torch reuses the pinned memory only once that copy is done."""
        staged = self.pinned(words.size, target.dtype).view(words.shape)
        staged.numpy()[:] = words
        return target.copy_(staged, non_blocking=True)

    def wait(self) -> None:
        """Return when this thread's work is done."""

    def check(self) -> str | None:
        """Look for a fault, and return it. After an illegal access, say, every CUDA call fails for good.

        torch, Triton and cuBLAS each report that in their own way, so the device is asked instead.
        """
        # To wait would spoil a capture. If another thread keeps its turn, a later check finds the fault.
        if self.fault is None and self.turn.acquire(timeout=_TURN_SECONDS):
            try:
                with suppress(RuntimeError):  # Other errors are reported once, which clears them.
                    self.wait()
                self.wait()
            except RuntimeError as error:
                cause = str(error).partition("\n")[0]
                self.fault = f"{self.name} has failed, and needs a new process: {cause}"
            finally:
                self.turn.release()
        return self.fault

    def free_bytes(self, wanted: int) -> int:
        """What is free, after giving back cached memory if that was less than `wanted`."""
        return sys.maxsize

    def recorder(self) -> Recorder:
        return Recorder()


class CudaRecorder(Recorder):
    """A graph holds the address of its capture stream's cuBLAS workspace. Other work on that stream would
    race with replays, and the death of any graph captured there frees the workspace. So a recorder has
    a stream to itself, and its graphs die together.
    """

    def __init__(self, device: "CudaDevice") -> None:
        self._turn = device.turn
        streams = (torch.cuda.Stream(device.name, priority=-1) for _ in range(_STREAMS))
        with self._turn:
            stream = next((one for one in streams if one.cuda_stream not in device.recorders), None)
            if stream is None:
                raise RuntimeError(f"{device.name} already has graphs of {_STREAMS} models")
            device.recorders[stream.cuda_stream] = self
        self._stream, self._pool = stream, torch.cuda.graph_pool_handle()

    def capture(self, work: Launch) -> Launch:
        work()  # Triton compiles and libraries load on first use, which a capture does not allow.
        graph = torch.cuda.CUDAGraph()
        # Another thread may still load a model or free a tensor, which the default mode would not survive.
        capturing = torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local")
        with self._turn, _no_collection(), capturing:
            result = work()

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay


class CudaDevice(Device):
    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.recorders: WeakValueDictionary[int, Recorder] = WeakValueDictionary()  # By stream.
        self._background = torch.cuda.Stream(name)

    def current(self) -> AbstractContextManager[object]:
        return torch.cuda.device(self.name)

    @contextmanager
    def background(self) -> Iterator[None]:
        with self.current():
            self._background.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._background):
                try:
                    yield
                finally:
                    self.wait()

    def pinned(self, size: int, dtype: torch.dtype) -> Tensor:
        return torch.empty(size, dtype=dtype, pin_memory=True)

    def wait(self) -> None:
        torch.cuda.current_stream(self.name).synchronize()

    def free_bytes(self, wanted: int) -> int:
        if torch.cuda.mem_get_info(self.name)[0] < wanted:
            with self.turn:  # It waits for the whole device, which would spoil a capture.
                torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(self.name)[0]

    def recorder(self) -> Recorder:
        return CudaRecorder(self)


@cache
def device_named(name: str) -> Device:
    """The one object for that device, and so its one `turn`, by whichever of its names."""
    if name == "cuda":
        return device_named(f"cuda:{torch.cuda.current_device()}")
    return CudaDevice(name) if torch.device(name).type == "cuda" else Device(name)


@contextmanager
def _no_collection() -> Iterator[None]:
    """The collector could destroy an old graph on this thread, which CUDA forbids during a capture."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
