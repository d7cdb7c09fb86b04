"""A model that is changed between two runs, whether it has come back whole or has stayed sharded."""

import lightning as L
import pytest
import torch
from lightning_utilities.core.imports import RequirementCache
from torch import nn

from tests.ranks import run
from tests.support import assert_close, ddp, fit, hsdp, staying_sharded

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")


class Language(L.LightningModule):
    def __init__(self, model=None):
        super().__init__()
        torch.manual_seed(0)
        sizes = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 2, "num_attention_heads": 2}
        config = transformers.LlamaConfig(vocab_size=13, initializer_range=0.2, **sizes)
        self.model = model or transformers.LlamaForCausalLM(config)

    def training_step(self, batch, index):
        return self.model(input_ids=batch[0][None], labels=batch[0][None]).loss

    def configure_optimizers(self):
        return torch.optim.SGD([param for param in self.parameters() if param.requires_grad], 0.1)


def resized(module):
    module.model.resize_token_embeddings(16, mean_resizing=False)
    return module


def with_adapters_and_a_new_head(module):
    module.model.lm_head = nn.Linear(8, 13, bias=False)
    config = peft.LoraConfig(r=2, use_dora=True, target_modules=["q_proj"], modules_to_save=["lm_head"])
    module.model = peft.get_peft_model(module.model, config)
    return module


def in_another_module(module):
    return Language(module.model)


def as_a_teacher(module):
    student = Language()
    student.teacher = module.requires_grad_(False)
    return student


def two_stages(make_trainer, change):
    fit(make_trainer("cpu"), module := Language(), 1)
    torch.manual_seed(1)
    return fit(make_trainer("cpu"), change(module), 2)


def test_the_second_stage_gives_ddps_weights_or_names_the_option():
    def body():
        for change in (resized, with_adapters_and_a_new_head, in_another_module, as_a_teacher):
            expected = two_stages(ddp, change)
            assert_close(two_stages(hsdp, change), expected)
            if change is not with_adapters_and_a_new_head:
                with pytest.raises(ValueError, match="`unshard_after_run=True`"):
                    two_stages(staying_sharded, change)
            elif RequirementCache("peft>=0.22"):  # Earlier ones size an adapter for the local shard.
                assert_close(two_stages(staying_sharded, change), expected)

    run(body, 2)
