"""Copying a rank's parts to the host, so that training may change them while a background save writes the copy."""

from collections.abc import Callable

import torch
from torch import Tensor

from lightning_hsdp.checkpoint.format.layout import KeyPath
from lightning_hsdp.checkpoint.format.snapshot import Snapshot
from lightning_hsdp.engine.ordering import before_next_use
from lightning_hsdp.mesh.flat import as_words

# Parts up to this many bytes, such as counters and random state, are copied anew for every save.
_SMALL = 2**14
_ALIGNMENT = 512


class HostBuffers:
    """One reused copy of a rank's parts."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._buffers: dict[KeyPath, Tensor] = {}
        self._stream = None if device.type == "cpu" else torch.Stream(device)

    def stage(self, snapshot: Snapshot, may_be_unchanged: bool, wait: Callable[[], None]) -> Callable[[], None]:
        """Put copies in the place of the snapshot's parts, and return the function that waits for them to arrive.

        ``wait`` returns once no save still reads the buffers. ``save_last=True`` saves one step twice in a row, and
        the second save can share the first one's copy.
        """
        parts = snapshot.parts
        large = {path: part for path, part in parts.items() if part.nbytes > _SMALL}
        if may_be_unchanged and all(self._has_copy_of(path, part) for path, part in large.items()):
            stale = {}
        else:
            stale = large
            wait()
            if not all(self._fits(path, part) for path, part in large.items()):
                self._buffers.clear()
                self._buffers = _allocate(large)
        snapshot.parts = {
            path: self._buffers[path] if path in large else part.to("cpu", non_blocking=True, copy=True)
            for path, part in parts.items()
        }
        on_side_stream = {path: part for path, part in stale.items() if path in snapshot.trained and not part.is_cpu}
        for path in stale.keys() - on_side_stream.keys():
            self._buffers[path].copy_(stale[path], non_blocking=True)
        return self._download(on_side_stream)

    def _download(self, parts: dict[KeyPath, Tensor]) -> Callable[[], None]:
        """Copy on a stream of our own, beside the next forward. Whatever next uses a shard waits for it first."""
        if self._stream is None:
            return lambda: None
        main = torch.accelerator.current_stream(self._device)
        self._stream.wait_stream(main)
        with self._stream:
            for path, part in parts.items():
                self._buffers[path].copy_(part, non_blocking=True)
                part.record_stream(self._stream)
        arrived = self._stream.record_event()

        def make_training_wait() -> None:
            for stream in {main, torch.accelerator.current_stream(self._device)}:
                stream.wait_event(arrived)

        def wait() -> None:
            with torch.accelerator.device_index(self._device.index):  # The writer's thread starts on device 0.
                arrived.synchronize()

        before_next_use(make_training_wait)
        return wait

    def _fits(self, path: KeyPath, part: Tensor) -> bool:
        buffer = self._buffers.get(path)
        return buffer is not None and (buffer.shape, buffer.dtype) == (part.shape, part.dtype)

    def _has_copy_of(self, path: KeyPath, part: Tensor) -> bool:
        return self._fits(path, part) and as_words(self._buffers[path].to(part.device)).equal(as_words(part))


def _allocate(parts: dict[KeyPath, Tensor]) -> dict[KeyPath, Tensor]:
    buffers = {path: torch.empty(p.shape, dtype=p.dtype, device="cpu") for path, p in parts.items() if p.is_cpu}
    for size, offsets in pack({path: part.nbytes for path, part in parts.items() if not part.is_cpu}):
        slab = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True).untyped_storage()
        for path, start in offsets.items():
            # A storage of its own, since `torch.save` writes all of the one behind a view.
            part = parts[path]
            buffers[path] = part.new_empty(0, device="cpu").set_(slab[start : start + part.nbytes]).view(part.shape)
    return buffers


def pack(sizes: dict[KeyPath, int]) -> list[tuple[int, dict[KeyPath, int]]]:
    """Slabs, each with its size and its tensors' offsets. Torch rounds pinned memory up to a power of two anyway."""
    left = {path: size + -size % _ALIGNMENT for path, size in sorted(sizes.items(), key=lambda item: -item[1])}
    slabs = []
    while left:
        # The largest that what is left can fill, or else the smallest that takes the largest tensor.
        size = max(1 << sum(left.values()).bit_length() - 1, 1 << (max(left.values()) - 1).bit_length())
        offsets = {}
        filled = 0
        for path in list(left):
            if filled + left[path] <= size:
                offsets[path] = filled
                filled += left.pop(path)
        slabs.append((size, offsets))
    return slabs
