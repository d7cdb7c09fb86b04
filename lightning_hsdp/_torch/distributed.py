"""Process groups, their store, and the index of a distributed checkpoint."""

from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.filesystem import _StorageInfo

StorageInfo = _StorageInfo
default_store = dist.distributed_c10d._get_default_store
set_timeout = dist.distributed_c10d._set_pg_timeout


def collectives_begun(group: Any, device: torch.device) -> int | None:
    """How many collectives this rank has begun on the group, if its backend counts them."""
    try:
        return group._get_backend(device)._get_sequence_number_for_group()
    except RuntimeError:
        return None
