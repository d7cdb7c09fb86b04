"""What a rank can ask of its replica, encoded so that the highest number among the ranks' requests goes first."""

import zlib
from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

# A key is below `_ARRIVE` for a write, and from 0 for a unit: even in an evaluation, and odd in training.
_ARRIVE = -1
_BATCH_COLLECTIVE = 2**47
_READ = 2**48


class OutOfStepError(RuntimeError):
    """The ranks do different things where they must do the same. All of them raise it."""


class Kind(Enum):
    """From the request that waits longest to the one that goes first."""

    WRITE = auto()
    ARRIVE = auto()
    UNSHARD = auto()
    BATCH_COLLECTIVE = auto()
    READ = auto()

    @staticmethod
    def of(key: int) -> "Kind":
        if key >= _READ:
            return Kind.READ
        if key >= _BATCH_COLLECTIVE:
            return Kind.BATCH_COLLECTIVE
        if key > _ARRIVE:
            return Kind.UNSHARD
        return Kind.ARRIVE if key == _ARRIVE else Kind.WRITE


def unit_key(number: int, is_training: bool) -> int:
    return 2 * number + is_training


def unit_number(key: int) -> int:
    return key // 2


def is_training_unshard(key: int) -> bool:
    return Kind.of(key) is Kind.UNSHARD and key % 2 == 1


class Request(NamedTuple):
    """Ranks that want the same have the same ``key``. The other fields are sent only if keys differ, or for an error."""

    key: int
    # For error messages, such as "reads `head.weight`".
    action: str
    # The numbers of the tensors that a read needs.
    tensors: Sequence[int] = ()

    @classmethod
    def arrive(cls) -> "Request":
        return cls(_ARRIVE, "goes on")

    @classmethod
    def write(cls, digest: int, action: str) -> "Request":
        return cls(_ARRIVE - 1 - digest % _READ, action)

    @classmethod
    def batch_collective(cls, action: str, is_compared: bool) -> "Request":
        digest = zlib.crc32(action.encode()) if is_compared else 0
        return cls(_BATCH_COLLECTIVE + digest, action)

    @classmethod
    def read(cls, digest: int, action: str, tensors: Sequence[int]) -> "Request":
        return cls(_READ + digest % _READ, action, tensors)
