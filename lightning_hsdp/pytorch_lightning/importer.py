"""Running the Trainer's adapter a second time, with its imports pointed at ``pytorch_lightning``.

That package has the same code as ``lightning.pytorch``, but classes of its own, which ours must derive from. So
``lightning_hsdp.pytorch_lightning.strategy`` is the file of ``lightning_hsdp.strategy``, and likewise for the modules
of ``trainer`` and ``callbacks``. The core exists once.
"""

import ast
import importlib
import importlib.util
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import CodeType, ModuleType

from lightning_hsdp import runtime
from lightning_hsdp.support.patches import Patches

_HERE = "lightning_hsdp.pytorch_lightning"
_ADAPTER_MODULES = {f"lightning_hsdp.{part}": f"{_HERE}.{part}" for part in ("strategy", "trainer", "callbacks")}
_IMPORTS = {**_ADAPTER_MODULES, "lightning.pytorch": "pytorch_lightning", "lightning.fabric": "lightning_fabric"}


def _renamed(module: str, packages: dict[str, str]) -> str:
    old = next((package for package in packages if f"{module}.".startswith(f"{package}.")), None)
    return packages[old] + module.removeprefix(old) if old else module


class _Loader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        """It is not cached, since the cache of this file holds the original."""
        tree = ast.parse(self.get_data(self.path), self.path)
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom) and node.module:
                node.module = _renamed(node.module, _IMPORTS)
        return compile(tree, self.path, "exec", dont_inherit=True)


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name == "pytorch_lightning":
            return _then_register(PathFinder.find_spec(name))
        original = _renamed(name, {new: original for original, new in _ADAPTER_MODULES.items()})
        spec = importlib.util.find_spec(original) if original != name else None
        if spec is None or spec.origin is None:
            return None
        return importlib.util.spec_from_file_location(name, spec.origin, loader=_Loader(name, spec.origin))


def _register() -> None:
    importlib.import_module(f"{_HERE}.strategy")


def _then_register(spec: ModuleSpec | None) -> ModuleSpec | None:
    """Make ``strategy="hsdp"`` work there as soon as the package has been imported."""
    if spec is not None and spec.loader is not None:
        run = spec.loader.exec_module

        def run_and_register(module: ModuleType) -> None:
            run(module)
            _register()

        vars(spec.loader)["exec_module"] = run_and_register  # The loader serves this one import.
    return spec


@runtime.shared
def import_hook(patches: Patches) -> None:
    """Serves the second copy of the adapter, and registers its strategy now or when ``pytorch_lightning`` is imported."""
    finder = _Finder()
    sys.meta_path.insert(0, finder)
    patches.undo_with("sys.meta_path", sys.meta_path.remove, finder)
    if "pytorch_lightning" in sys.modules:
        _register()
