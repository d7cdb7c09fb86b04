"""Every causal family of transformers that has a tensor-parallel plan, at a tiny size, against one process.

python -m benchmarks.tensor_families [NAME ...]

Each trains for two steps with SGD, on two ranks that split its layers by its own plan. A name is a `model_type`.
"""

import argparse
import copy
import itertools
import os
import re
import tempfile
from collections import defaultdict
from functools import partial

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CAUSAL

from benchmarks import families, measure
from benchmarks.families import COUNTS, DEPTHS, WIDTHS

TOLERANCE, PARAMETERS = 1e-5, 20e6
MATCHES, REFUSED, NOT_BUILT = "matches", "refused", "does not train this small in one process"
LATENT = {r"(kv|q|o)_lora_rank|(v|qk_rope|qk_nope)_head_dim|rotary_dim": 16, "qk_head_dim": 32}


def has_plan(family):
    config = transformers.CONFIG_MAPPING[family]
    return any(getattr(each, "base_model_tp_plan", None) for each in (config, *config.sub_configs.values()))


def trained(trainer, model):
    from tests.sharding.test_transformers import Wrapper
    from tests.support import loader, weights

    tokens = torch.randint(3, 90, (2, 2, 8), generator=torch.Generator().manual_seed(0))
    trainer.fit(
        module := Wrapper(lambda: model), loader([{"input_ids": x, "labels": x, "use_cache": False} for x in tokens])
    )
    return weights(module)


def tiny(family):
    """A model in eval mode, so without dropout, and its weights after one process has trained a copy."""
    from tests.support import single

    cls, reason = getattr(transformers, CAUSAL[family]), None
    ways = (DEPTHS | COUNTS | WIDTHS | LATENT, COUNTS | WIDTHS | LATENT, DEPTHS | COUNTS | WIDTHS, DEPTHS | COUNTS)
    for limits, complete in itertools.product(ways, (dict, families.completed)):
        try:
            settings = families.shrunk(complete(families.default_settings(cls.config_class)), limits)
            config = cls.config_class.from_dict(settings)
            with torch.device("meta"):
                if (size := cls(copy.deepcopy(config)).num_parameters()) > PARAMETERS:
                    raise MemoryError(f"{size / 1e6:.0f} million parameters")
            torch.manual_seed(0)
            families.scramble(model := cls(config).float().eval())
            expected = trained(single("cpu", gradient_clip_val=1.0), copy.deepcopy(model))
            if not all(value.isfinite().all() for value in expected.values()):
                raise ArithmeticError("Its weights are not finite.")
            return model, expected
        except Exception as error:
            reason = reason or f"{type(error).__name__}: {error}"
    raise families.NotBuilt(reason)


def outcome(family):
    from tests.tensor.support import split

    measure.hush()
    try:
        model, expected = tiny(family)
        found = trained(split("cpu", 1, plan="auto", gradient_clip_val=1.0), model)
    except families.NotBuilt as error:
        return NOT_BUILT, str(error)
    except (ValueError, RuntimeError) as error:
        if not re.search("`tensor_parallel_|tensor group", str(error)):
            raise
        return REFUSED, str(error)
    gap = max((found[key].double() - value).abs().max().item() for key, value in expected.items() if value.numel())
    return MATCHES if gap <= TOLERANCE else "DIFFERS", f"{gap:.0e}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", help="default: all")
    names, found = parser.parse_args().names, defaultdict(list)
    import tests.conftest  # noqa: F401  (makes ranks share few cores well)
    from benchmarks.tensor_families import outcome
    from tests.ranks import launch

    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for family in names or filter(has_plan, CAUSAL):
            job = launch(partial(outcome, family), 2)
            kind, text = job.results[0] if not any(job.codes) else ("FAILS", job.logs[0][-1500 if names else -200 :])
            found[kind].append(family)
            print(f"{family} {kind}: {text if kind == 'FAILS' else text[:200]}", flush=True)
    for kind, each in sorted(found.items()):
        print(f"\n{kind}, {len(each)}: {', '.join(each)}")
    raise SystemExit(any(kind.isupper() for kind in found))


if __name__ == "__main__":
    main()
