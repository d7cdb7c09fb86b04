"""The user's ``CheckpointIO``, whose own methods write, read and remove full checkpoints in place of ours."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, TypeVar

Method = TypeVar("Method")


class CheckpointIOLike(Protocol):
    """A ``CheckpointIO`` from any of Lightning's packages, none of which this layer imports."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: str, storage_options: object = None) -> None: ...

    def load_checkpoint(self, path: str, *, weights_only: bool | None = None) -> dict[str, Any]: ...

    def remove_checkpoint(self, path: str) -> None: ...


@dataclass(frozen=True)
class CheckpointPlugin:
    """The methods that the user has overridden.

    A method is None where the plugin has ``TorchCheckpointIO``'s, since ours does the same with checksums.
    """

    name: str = "TorchCheckpointIO"
    save: Callable[[dict[str, Any], str], None] | None = None
    load: Callable[..., dict[str, Any]] | None = None
    remove: Callable[[str], None] | None = None
    # Whether it came inside an `AsyncCheckpointIO`, whose thread would still be writing when we commit.
    is_async: bool = False

    @classmethod
    def of(
        cls, checkpoint_io: CheckpointIOLike, state_dict_type: str, storage_options: object = None
    ) -> "CheckpointPlugin":
        is_async = False
        while _is_lightnings(type(checkpoint_io), "async_plugin") and hasattr(checkpoint_io, "checkpoint_io"):
            checkpoint_io = checkpoint_io.checkpoint_io
            is_async = True
        name = type(checkpoint_io).__name__
        if any(_is_lightnings(base, "async_plugin") for base in type(checkpoint_io).__mro__):
            raise ValueError(
                f"A `CheckpointIO` must have written its file when `save_checkpoint` returns, but `{name}` derives from `AsyncCheckpointIO`."
                " Derive it from `TorchCheckpointIO`, and pass `async_save=True`."
            )

        save = _if_overridden(checkpoint_io.save_checkpoint)
        load = _if_overridden(checkpoint_io.load_checkpoint)
        remove = _if_overridden(checkpoint_io.remove_checkpoint)
        if state_dict_type == "sharded" and (save or load or remove):
            raise ValueError(
                f"`state_dict_type` must be 'full' with a `{name}`, which handles one file, but is 'sharded'."
                " Leave out one of the two."
            )
        if storage_options is not None and save is None:
            raise TypeError(
                "`storage_options` must be left out, unless a `CheckpointIO` of your own takes them. Configure remote storage through fsspec instead."
            )
        save_with_options = partial(save, storage_options=storage_options) if save is not None else None
        return cls(name, save_with_options, load, remove, is_async)


NO_PLUGIN = CheckpointPlugin()


def _if_overridden(method: Method) -> Method | None:
    return None if _is_lightnings(method, "torch_io") else method


def _is_lightnings(definition: object, module: str) -> bool:
    """Whether Lightning defines a class or a method there. ``functools.wraps`` gives a wrapper the same module."""
    is_wrapper = hasattr(definition, "__wrapped__")
    return not is_wrapper and getattr(definition, "__module__", "").endswith(f".plugins.io.{module}")
