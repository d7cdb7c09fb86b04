"""Instruction fine-tuning of a pretrained causal model, in full or with LoRA, ending in a folder for from_pretrained.

python -m examples.instruct fit --config configs/instruct.yaml

Each line of the data is {"prompt": ..., "response": ...} or {"messages": [{"role": ..., "content": ...}, ...]}.
"""

import json
import re
from pathlib import Path

import lightning as L
import torch
from jinja2 import TemplateError
from lightning.pytorch.cli import LightningCLI
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from lightning_hsdp.cli.main import main as lightning_hsdp_command

IGNORED = -100
MAX_LINE_BYTES = 4_000_000


class Instruct(L.LightningModule):
    def __init__(self, name: str, lr: float = 2e-5, lora_rank: int = 0):
        super().__init__()
        self.save_hyperparameters()
        self.model = None
        # With LoRA, checkpoints hold only the adapter, and the strategy's `pretrained` supplies the rest.
        self.strict_loading = not lora_rank

    def configure_model(self):
        if self.model is not None:
            return
        name, rank = self.hparams.name, self.hparams.lora_rank
        with torch.device("meta"):
            dtype = torch.bfloat16 if rank else torch.float32  # Only a frozen base needs no float32 copy.
            self.model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name), dtype=dtype)
            if rank:
                from peft import LoraConfig, get_peft_model

                lora = LoraConfig(task_type="CAUSAL_LM", r=rank, lora_alpha=2 * rank, target_modules="all-linear")
                self.model = get_peft_model(self.model, lora)

    def training_step(self, batch, index):
        loss = self.model(**batch, use_cache=False).loss
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def on_save_checkpoint(self, checkpoint):
        if self.hparams.lora_rank:
            checkpoint["state_dict"] = {key: value for key, value in checkpoint["state_dict"].items() if "lora_" in key}

    def configure_optimizers(self):
        return torch.optim.AdamW([param for param in self.parameters() if param.requires_grad], self.hparams.lr)


def parse_messages(line: bytes) -> list[dict[str, str]]:
    if len(line) > MAX_LINE_BYTES:
        raise ValueError(f"expected one example of at most {MAX_LINE_BYTES:,} bytes, but the line has {len(line):,}")
    try:
        record = json.loads(line.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise ValueError(
            f"byte {error.start + 1} is not UTF-8: a character was cut, or the encoding is another"
        ) from None
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None
    if not isinstance(record, dict):
        raise ValueError("expected a JSON object")
    pair = [{"role": "user", "content": record.get("prompt")}, {"role": "assistant", "content": record.get("response")}]
    messages = record.get("messages", pair)
    for message in messages if isinstance(messages, list) else ():
        if isinstance(message, dict):
            message["role"] = str(message.get("role")).strip().lower()
    if not isinstance(messages, list) or not all(
        isinstance(m, dict) and m.get("role") in ("system", "user", "assistant") and isinstance(m.get("content"), str)
        for m in messages
    ):
        raise ValueError(
            'expected "prompt" and "response" texts, or "messages" with a role (system, user, assistant) and a text each'
        )
    if half := re.search("[\ud800-\udfff]", "".join(m["content"] for m in messages)):
        raise ValueError(f"{half[0]!a} is half of a character, such as an emoji that was cut in two")
    if not any(m["role"] == "assistant" and m["content"].strip() for m in messages[1:]):
        raise ValueError("there is no response to learn")
    return messages


def render(tokenizer, messages: list[dict[str, str]], ask: bool) -> str:
    """The conversation as text. With ``ask``, it ends where the next response begins."""
    if tokenizer.chat_template:
        return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=ask)
    ends = {"assistant": tokenizer.eos_token}
    text = "".join(f"{m['role'].title()}:\n{m['content']}{ends.get(m['role'], '')}\n" for m in messages)
    return text + "Assistant:\n" * ask


def encode(tokenizer, messages: list[dict[str, str]], max_length: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Tokens, and labels that are ignored everywhere but in the responses."""
    text, spans = render(tokenizer, messages, False), []
    encoded = tokenizer(text, add_special_tokens=not tokenizer.chat_template, return_offsets_mapping=True)
    tokens, offsets = torch.tensor(encoded.input_ids[:max_length]), encoded.offset_mapping[:max_length]
    kept = max(end for _, end in offsets)
    for index in (index for index, message in enumerate(messages) if index and message["role"] == "assistant"):
        before, through = render(tokenizer, messages[:index], True), render(tokenizer, messages[: index + 1], False)
        if not (through.startswith(before) and text.startswith(through)):
            raise ValueError("the chat template rewrites earlier turns, so the responses cannot be located")
        spans.append((len(before), len(through.rstrip())))
        if len(through) >= kept:
            break
    learned = torch.tensor([any(a < end and start < b for a, b in spans) for start, end in offsets])
    if not learned[1:].any():
        raise ValueError(f"the response begins after `max_length` ({max_length}) tokens")
    return tokens, tokens.where(learned, IGNORED)


class Conversations(L.LightningDataModule):
    def __init__(self, file: str, name: str, batch_size: int = 2, max_length: int = 1024):
        super().__init__()
        self.tokenizer, self.batch_size, self.examples = AutoTokenizer.from_pretrained(name), batch_size, []
        for number, line in enumerate(Path(file).expanduser().read_bytes().splitlines(), start=1):
            try:
                if line.removeprefix(b"\xef\xbb\xbf").strip():
                    self.examples.append(encode(self.tokenizer, parse_messages(line), max_length))
            except (ValueError, TemplateError) as error:
                raise ValueError(f"{file}, line {number}: {getattr(error, 'msg', error)}") from None
        if not self.examples:
            raise ValueError(f"{file} has no examples.")

    def train_dataloader(self):
        def collate(examples):
            tokens, labels = zip(*examples, strict=True)
            return {
                "input_ids": pad_sequence(tokens, batch_first=True),
                "attention_mask": pad_sequence(list(map(torch.ones_like, tokens)), batch_first=True),
                "labels": pad_sequence(labels, batch_first=True, padding_value=IGNORED),
            }

        return DataLoader(self.examples, self.batch_size, shuffle=True, collate_fn=collate)


class CLI(LightningCLI):
    def add_arguments_to_parser(self, parser):
        parser.link_arguments("model.name", "data.name")
        parser.link_arguments("model.name", "trainer.strategy.init_args.pretrained")

    def after_fit(self):
        final, folder = (f"{self.trainer.default_root_dir}/{name}" for name in ("final.ckpt", "export"))
        self.trainer.save_checkpoint(final, weights_only=True)
        if self.trainer.is_global_zero:
            self.datamodule.tokenizer.save_pretrained(folder)
            if lightning_hsdp_command(["export", final, folder]):
                raise SystemExit(1)


if __name__ == "__main__":
    CLI(Instruct, Conversations, save_config_kwargs={"overwrite": True})
