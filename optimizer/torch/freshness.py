"""Noticing that weights have changed, without reading them at every call.

Version counters miss writes through `.data`. So each tensor's storage is marked copy-on-write,
with no other owner. PyTorch drops the mark, without copying, when anything asks to write there.
Only then, or if a storage cannot carry the mark, are the contents compared.
"""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Sequence

import torch

_is_marked = torch._C._is_cow_tensor
_address = torch._C._data_address


class Watch:
    _markings = 0
    """Counts new marks. One that another watch made may hide a write from this one."""

    def __init__(self) -> None:
        self._addresses: list[tuple[int, int]] = []
        self._checksums: list[int] = []
        self._seen = -1

    def changed(self, tensors: Sequence[torch.Tensor]) -> bool:
        """Whether the values differ from those at the last call. At the first, they do."""
        addresses = [(_address(x), x.storage_offset()) for x in tensors]
        before = self._checksums
        if self._seen != Watch._markings or addresses != self._addresses:
            doubtful = list(range(len(tensors)))
        elif not (doubtful := [n for n, x in enumerate(tensors) if not _is_marked(x)]):
            return False
        first, after = self._seen < 0, list(before) or [0] * len(tensors)
        for n in doubtful:
            after[n] = zlib.crc32(tensors[n].detach().reshape(-1).clone().numpy())
            _mark(tensors[n])
        self._addresses, self._checksums, self._seen = addresses, after, Watch._markings
        return first or after != before


def _mark(x: torch.Tensor) -> None:
    # NumPy can write behind PyTorch's back, and a storage that it has seen is not resizable.
    if not _is_marked(x) and x.untyped_storage().resizable():
        with contextlib.suppress(RuntimeError):  # Shared and mapped memory cannot be marked.
            torch._lazy_clone(x.detach())
            Watch._markings += 1
