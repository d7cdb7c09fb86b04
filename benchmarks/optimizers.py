"""Every optimizer of four libraries at its default options, against one process in float64.

python -m benchmarks.optimizers [--layout auto] [NAME ...]

An epoch on a 2x2 mesh, a sharded checkpoint, and an epoch on a 1x4 mesh. timm needs the environment of `make test-newest`.
"""

import argparse
import importlib
import inspect
import logging
import os
import tempfile
import warnings
from collections import defaultdict
from functools import partial

import torch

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
    required = [
        key for key, each in arguments.items() if each.default is each.empty and each.kind is each.POSITIONAL_OR_KEYWORD
    ]
    matrices, others = ([p for p in params if (p.ndim == 2) == wanted] for wanted in (True, False))
    if cls is torch.optim.Muon:
        params = matrices
    elif "use_muon" in inspect.getsource(cls.__init__) and library == "pytorch-optimizer":
        params = [{"params": matrices, "use_muon": True}, {"params": others, "use_muon": False}]
    known = {"params": params, "model": module, "lr": 1e-3, "num_iterations": 100, "num_data": 100}
    return cls(**{key: known[key] if key in known else inner(key, params) for key in required})


def inner(key, params):
    if "optimizer" not in key:
        raise TypeError(f"It needs `{key}`.")
    return torch.optim.AdamW(params)


def reference(build):
    """The weights of one process, and how far they move when rounding alone, or the random state, is different."""
    import lightning as L

    from tests.optimizers.support import gap, in_one_process
    from tests.support import weights

    class Disturb(L.Callback):
        def on_before_optimizer_step(self, trainer, module, optimizer):
            for grad in (param.grad for param in module.parameters() if param.grad is not None):
                grad.add_(torch.randn_like(grad), alpha=ROUNDING * grad.abs().max().item())

    start, expected = weights(build()), in_one_process("cpu", build)
    return start, expected, gap(in_one_process("cpu", build, callbacks=[Disturb()]), expected, start)


def outcome(library, name, layout):
    from tests.optimizers.support import Tuned, across_meshes, gap, resumed_in_one_process
    from tests.ranks import launch

    build = partial(Tuned, partial(make, library, name))
    try:
        start, expected, noise = reference(build)
        if not gap(resumed := resumed_in_one_process("cpu", build), expected, start) <= max(TOLERANCE, noise):
            expected, name = resumed, f"{name}*"
    except Exception as error:
        return "does not run in one process", f"{name} ({type(error).__name__}: {str(error)[:60]})"
    runs = [(size, {"optimizer_layout": layout}) for size in (2, 4)]
    job = launch(partial(across_meshes, "cpu", build, runs), deadline=120)
    if any(job.codes):
        return "FAILS", f"{name} ({job.logs[0].strip().splitlines()[-1][:200]})"
    (first, layouts), *others = job.results
    if any(gap(other, first, start) for other, _ in others):
        return "DIFFERS between ranks", name
    if (found := gap(first, expected, start)) <= TOLERANCE:
        return f"matches on {layouts[-1]}", name
    kind = "draws random numbers or magnifies rounding" if not noise <= TOLERANCE else "DIFFERS"
    return kind, f"{name} ({layouts[-1]}: {found:.0e}, and {noise:.0e} in one process)"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", help="optimizers or libraries")
    parser.add_argument("--layout", default="auto")
    arguments = parser.parse_args()
    import tests.conftest  # noqa: F401  (makes ranks share few cores well)

    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    torch.set_num_threads(1)
    found = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for library in LIBRARIES:
            for name in (
                classes(library)
                if not set(arguments.names) & set(LIBRARIES) - {library} or library in arguments.names
                else ()
            ):
                if not arguments.names or {name, library} & set(arguments.names):
                    kind, text = outcome(library, name, arguments.layout)
                    found[kind, library].append(text)
                    print(f"{library} {text}: {kind}", flush=True)
    print("\nA star means that it is compared with one process that resumes too, which gives another result.")
    for (kind, library), names in sorted(found.items()):
        print(f"\n{kind}, {library}, {len(names)}: {', '.join(names)}")
    print(f"\n{sum(len(names) for (kind, _), names in found.items() if kind.startswith('matches'))} match one process.")
    raise SystemExit(any(kind[:5].isupper() for kind, _ in found))


if __name__ == "__main__":
    main()
