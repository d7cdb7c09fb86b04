"""Every optimizer of four libraries at its default options, against one process in float64.

python -m benchmarks.optimizers [--layout auto] [NAME ...]

An epoch on a 2x2 mesh, a sharded checkpoint, and an epoch on a 1x4 mesh. timm needs the environment of `make test-newest`.
"""

import argparse
import importlib
import importlib.util
import inspect
import os
import tempfile
from collections import defaultdict
from functools import partial

import torch

from benchmarks import measure

LIBRARIES = {
    "torch": "torch.optim",
    "transformers": "transformers.optimization",
    "timm": "timm.optim",
    "pytorch-optimizer": "pytorch_optimizer",
}
TOLERANCE = 1e-6
# What the four ranks' gradients differ by from one process's, relative to their size.
ROUNDING = 1e-15


def classes(library):
    module = importlib.import_module(LIBRARIES[library])
    found = {
        name: cls
        for name, cls in vars(module).items()
        if inspect.isclass(cls) and issubclass(cls, torch.optim.Optimizer)
    }
    package = LIBRARIES[library].partition(".")[0]
    own = {cls: name for name, cls in sorted(found.items(), reverse=True) if cls.__module__.startswith(package)}
    return sorted(name for cls, name in own.items() if cls is not torch.optim.Optimizer)


def make(library, name, module):
    """With only what it has no default for."""
    cls, params = getattr(importlib.import_module(LIBRARIES[library]), name), list(module.parameters())
    arguments = inspect.signature(cls).parameters
    named = {key: each.default for key, each in arguments.items() if each.kind is not each.VAR_KEYWORD}
    required = [
        key
        for key, default in named.items()
        if default is inspect.Parameter.empty or repr(default) == "<required parameter>"
    ]
    matrices, others = ([p for p in params if (p.ndim == 2) == wanted] for wanted in (True, False))
    if cls is torch.optim.Muon or name == "SpectralSphere":
        params = matrices
    elif library == "pytorch-optimizer" and any(
        "use_muon" in inspect.getsource(each)
        for each in cls.__mro__[:2]
        if each.__module__.startswith("pytorch_optimizer.optimizer")
    ):
        params = [{"params": matrices, "use_muon": True}, {"params": others, "use_muon": False}]
    known = {"params": params, "model": module, "lr": 1e-3, "num_iterations": 100, "num_data": 100}
    return cls(**{key: known[key] if key in known else inner(key, params) for key in required})


def inner(key, params):
    if "optimizer" not in key:
        raise TypeError(f"It needs `{key}`.")
    return torch.optim.AdamW(params)


def reference(build):
    """The weights of one process, whether rounding alone changes them, and whether another random state does."""
    import lightning as L

    from tests.optimizers.support import gap, in_one_process
    from tests.support import weights

    class Disturb(L.Callback):
        def on_before_optimizer_step(self, trainer, module, optimizer):
            for grad in (param.grad for param in module.parameters() if param.grad is not None):
                noise = torch.randn(grad.shape, generator=generator) * (grad != 0)
                grad.add_(noise, alpha=ROUNDING * grad.abs().max().item())

    class Reseed(L.Callback):
        def on_train_start(self, *_):
            L.seed_everything(1, verbose=False)

    start, expected, generator = weights(build()), in_one_process("cpu", build), torch.Generator()
    others = (in_one_process("cpu", build, callbacks=[callback]) for callback in (Disturb(), Reseed()))
    return start, expected, *(not gap(other, expected, start) <= TOLERANCE / 10 for other in others)


def outcome(library, name, layout):
    from tests.optimizers.support import Tuned, across_meshes, gap, resumed_in_one_process
    from tests.ranks import launch

    build = partial(Tuned, partial(make, library, name))
    try:
        start, expected, is_touchy, draws = reference(build)
        if gap(expected, expected, start) != 0:
            raise ArithmeticError("Its weights stand still, or are not finite.")
        if gap(resumed := resumed_in_one_process("cpu", build), expected, start) > TOLERANCE / 10 and not draws:
            expected, name = resumed, f"{name} (r)"
    except Exception as error:
        return "does not run in one process", f"{name} ({type(error).__name__}: {str(error)[:60]})"
    runs = [(size, {"optimizer_layout": layout}) for size in (2, 4)]
    job = launch(partial(across_meshes, "cpu", build, runs, split=not is_touchy), deadline=180)
    if any(job.codes):
        return "FAILS", f"{name} ({job.logs[0].strip().splitlines()[-1][:200]})"
    (first, layouts), *others = job.results
    if any(gap(other, first, start) for other, _ in others):
        return "DIFFERS between ranks", name
    if draws:
        return f"draws random numbers, and its replicas agree on {layouts[-1]}", name
    if (found := gap(first, expected, start)) <= TOLERANCE:
        return f"matches on {layouts[-1]}", name + " (b)" * is_touchy
    return "DIFFERS", f"{name} ({layouts[-1]}: {found:.0e})"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", help="optimizers or libraries (default: all)")
    parser.add_argument("--layout", default="auto")
    arguments = parser.parse_args()
    import tests.conftest  # noqa: F401  (makes ranks share few cores well)

    measure.hush()
    found, wanted = defaultdict(list), set(arguments.names or LIBRARIES)
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for library in LIBRARIES:
            is_installed = library in wanted or importlib.util.find_spec(LIBRARIES[library].partition(".")[0])
            for name in (name for name in (classes(library) if is_installed else ()) if {name, library} & wanted):
                kind, text = outcome(library, name, arguments.layout)
                found[kind, library].append(text)
                print(f"{library} {text}: {kind}", flush=True)
    for (kind, library), names in sorted(found.items()):
        print(f"\n{kind}, {library}, {len(names)}: {', '.join(names)}")
    print("\n(b) It magnifies rounding, so every rank has had the whole batch.")
    print("(r) A resume changes its result in one process too, so that process has resumed as well.")
    print(f"{sum(len(names) for (kind, _), names in found.items() if kind.startswith('matches'))} match one process.")
    raise SystemExit(any(kind[:5].isupper() for kind, _ in found))


if __name__ == "__main__":
    main()
