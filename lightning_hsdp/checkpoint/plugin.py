"""The user's ``CheckpointIO``, whose own methods write, read and remove full checkpoints in place of ours."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any


@dataclass(frozen=True)
class CheckpointPlugin:
    """A method is None where the plugin has ``TorchCheckpointIO``'s, since ours does the same with checksums."""

    name: str = "TorchCheckpointIO"
    save: Callable[[dict[str, Any], str], None] | None = None
    load: Callable[..., dict[str, Any]] | None = None
    remove: Callable[[str], None] | None = None
    # Whether it came inside an `AsyncCheckpointIO`, whose thread would still be writing when we commit.
    is_async: bool = False

    @classmethod
    def of(cls, checkpoint_io: Any, state_dict_type: str, storage_options: Any = None) -> "CheckpointPlugin":
        """``checkpoint_io`` is from any of Lightning's packages."""
        is_async = False
        while _is_lightnings(type(checkpoint_io), "async_plugin"):
            checkpoint_io = checkpoint_io.checkpoint_io
            is_async = True
        name = type(checkpoint_io).__name__
        if any(_is_lightnings(base, "async_plugin") for base in type(checkpoint_io).__mro__):
            raise ValueError(
                f"A `CheckpointIO` must have written its file when `save_checkpoint` returns, but `{name}` derives from `AsyncCheckpointIO`."
                " Derive it from `TorchCheckpointIO`, and pass `async_save=True`."
            )

        methods = checkpoint_io.save_checkpoint, checkpoint_io.load_checkpoint, checkpoint_io.remove_checkpoint
        save, load, remove = (None if _is_lightnings(method, "torch_io") else method for method in methods)
        if state_dict_type == "sharded" and (save or load or remove):
            raise ValueError(
                f"`state_dict_type` must be 'full' with a `{name}`, which handles one file, but is 'sharded'."
                " Leave out one of the two."
            )
        if storage_options is not None and save is None:
            raise TypeError(
                "`storage_options` must be left out, unless a `CheckpointIO` of your own takes them. Configure remote storage through fsspec instead."
            )
        return cls(name, save and partial(save, storage_options=storage_options), load, remove, is_async)


NO_PLUGIN = CheckpointPlugin()


def _is_lightnings(definition: object, module: str) -> bool:
    """For a class or a method. A wrapper from ``functools.wraps`` names the module of what it wraps."""
    is_wrapper = hasattr(definition, "__wrapped__")
    return not is_wrapper and getattr(definition, "__module__", "").endswith(f".plugins.io.{module}")
