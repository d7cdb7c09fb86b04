import importlib
import pkgutil
import sys

from benchmarks import scale

parts = [module.name for module in pkgutil.iter_modules(scale.__path__) if not module.name.startswith("_")]
if unknown := set(sys.argv[1:]) - set(parts):
    sys.exit(f"The parts are {', '.join(parts)}, but not {', '.join(sorted(unknown))}.")
for part in sys.argv[1:] or parts:
    importlib.import_module(f"benchmarks.scale.{part}").main()
