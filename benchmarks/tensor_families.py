"""Every causal family of transformers that has a tensor-parallel plan, at a tiny size, against one process.

python -m benchmarks.tensor_families [NAME ...]

Each trains for two steps with SGD, on two ranks that split its layers by its own plan. A name is a `model_type`.
It does so once on plain slices, as if `SHOWN` listed it, and once on split tensors, as if it did not. Then it
trains with dropout wherever its config has a chance for that, as if `SHOWN` listed it.
"""

import argparse
import copy
import itertools
import os
import re
import tempfile
from collections import defaultdict
from contextlib import suppress
from functools import partial
from unittest import mock

import lightning as L
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CAUSAL

from benchmarks import families, measure
from benchmarks.families import COUNTS, DEPTHS, WIDTHS
from lightning_hsdp.parallel.tensor.activations import as_split

TOLERANCE, PARAMETERS = 1e-5, 20e6
MATCHES, REFUSED, NOT_BUILT = "matches", "refused", "does not train this small in one process"
LATENT = {r"(kv|q|o)_lora_rank|(v|qk_rope|qk_nope)_head_dim|rotary_dim": 16, "qk_head_dim": 32}


def has_plan(family):
    config = transformers.CONFIG_MAPPING[family]
    return any(getattr(each, "base_model_tp_plan", None) for each in (config, *config.sub_configs.values()))


class Seeding(L.Callback):
    def on_train_batch_start(self, trainer, module, batch, index):
        torch.manual_seed(index)


def with_dropout(settings, chance):
    def changed(key, value):
        if isinstance(value, dict):
            return with_dropout(value, chance)
        return chance if re.search("dropout|pdrop", str(key)) and type(value) in (int, float) else value

    return {key: changed(key, value) for key, value in settings.items()}


def trained(trainer, model):
    from tests.sharding.test_transformers import Wrapper
    from tests.support import loader, weights

    tokens = torch.randint(3, 90, (2, 2, 8), generator=torch.Generator().manual_seed(0))
    trainer.callbacks.append(Seeding())
    trainer.fit(
        module := Wrapper(lambda: model), loader([{"input_ids": x, "labels": x, "use_cache": False} for x in tokens])
    )
    return weights(module)


def tiny(family, has_dropout=False):
    """A model, and its weights after one process has trained a copy."""
    from tests.support import single

    cls, reason = getattr(transformers, CAUSAL[family]), None
    ways = (DEPTHS | COUNTS | WIDTHS | LATENT, COUNTS | WIDTHS | LATENT, DEPTHS | COUNTS | WIDTHS, DEPTHS | COUNTS)
    for limits, complete in itertools.product(ways, (dict, families.completed)):
        try:
            settings = families.shrunk(complete(families.default_settings(cls.config_class)), limits)
            config = cls.config_class.from_dict(with_dropout(settings, 0.2 if has_dropout else 0.0))
            with torch.device("meta"):
                if (size := cls(copy.deepcopy(config)).num_parameters()) > PARAMETERS:
                    raise MemoryError(f"{size / 1e6:.0f} million parameters")
            torch.manual_seed(0)
            families.scramble(model := cls(config).float().train(has_dropout))
            expected = trained(single("cpu", gradient_clip_val=1.0), copy.deepcopy(model))
            if not all(value.isfinite().all() for value in expected.values()):
                raise ArithmeticError("Its weights are not finite.")
            return model, expected
        except Exception as error:
            reason = reason or f"{type(error).__name__}: {error}"
    raise families.NotBuilt(reason)


def types_in(model):
    return {module.config.model_type for module in model.modules() if isinstance(module, transformers.PreTrainedModel)}


def gap_of(model, expected, shown):
    """Also returns whether any activation was a split tensor."""
    from tests.tensor.support import split

    with (
        mock.patch("lightning_hsdp.weights.huggingface.families.SHOWN", shown),
        mock.patch("lightning_hsdp.parallel.tensor.layers.as_split", wraps=as_split) as splitting,
    ):
        found = trained(split("cpu", 1, plan="auto", gradient_clip_val=1.0), copy.deepcopy(model))
    gaps = [(found[key].double() - value).abs().max() for key, value in expected.items() if value.numel()]
    return torch.stack(gaps).max().item(), splitting.called


def outcome(family):
    measure.hush()
    split = None
    try:
        model, expected = tiny(family)
        split, _ = gap_of(model, expected, set())
        plain, has_split_tensors = gap_of(model, expected, types_in(model))
    except families.NotBuilt as error:
        return NOT_BUILT, str(error)
    except (ValueError, RuntimeError) as error:
        if not re.search("`tensor_parallel_|tensor group", str(error)):
            raise
        if split is None:
            return REFUSED, str(error)
        return "matches on split tensors only" if split <= TOLERANCE else "DIFFERS", f"{split:.0e}"
    gaps = {"on plain slices": plain, "on split tensors": split}
    with suppress(families.NotBuilt):  # A family may refuse dropout.
        gaps["with dropout"], _ = gap_of(*tiny(family, has_dropout=True), types_in(model))
    text = ", ".join(f"{gap:.0e} {way}" for way, gap in gaps.items())
    if not all(gap <= TOLERANCE for gap in gaps.values()):
        return "DIFFERS", text
    return "matches, with some split tensors" if has_split_tensors else MATCHES, text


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
