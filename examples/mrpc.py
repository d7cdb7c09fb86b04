"""Fine-tune BERT to tell paraphrases, on MRPC in GLUE's layout: a folder with train.tsv and dev.tsv.

python -m examples.mrpc fit --config configs/mrpc.yaml --data.folder path/to/MRPC
"""

from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.cli import LightningCLI
from torch.utils.data import DataLoader
from torchmetrics.classification import BinaryAccuracy
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer, get_linear_schedule_with_warmup


class Paraphrases(L.LightningModule):
    def __init__(self, name: str = "google-bert/bert-base-cased", lr: float = 2e-5, warmup: float = 0.1):
        super().__init__()
        self.save_hyperparameters()
        self.model = None
        self.accuracy = BinaryAccuracy()

    def configure_model(self):
        if self.model is None:
            # No memory is taken here. The strategy's `pretrained` reads each rank's slices and initializes the head.
            with torch.device("meta"):
                self.model = AutoModelForSequenceClassification.from_config(
                    AutoConfig.from_pretrained(self.hparams.name),
                    dtype=torch.float32,  # Or the config's dtype would be the master weights' too.
                )

    def training_step(self, batch, index):
        loss = self.model(**batch).loss
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch, index):
        self.accuracy.update(self.model(**batch).logits.argmax(-1), batch["labels"])
        self.log("accuracy", self.accuracy, prog_bar=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), self.hparams.lr, fused=True)
        steps = self.trainer.estimated_stepping_batches
        scheduler = get_linear_schedule_with_warmup(optimizer, int(self.hparams.warmup * steps), steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def read_pairs(path: Path) -> list[tuple[int, str, str]]:
    """The files have a byte-order mark and unbalanced quotes, so they are split on tabs and nothing else."""
    pairs = []
    for number, line in enumerate(path.read_text("utf-8-sig").split("\n"), start=1):
        fields = [field.strip() for field in line.split("\t")]
        if not any(fields) or (not pairs and fields[0].lower() == "quality"):
            continue
        if len(fields) < 5 or fields[0] not in ("0", "1") or any(fields[5:]):
            raise ValueError(
                f"{path}, line {number}: expected a label of 0 or 1, two ids and two sentences, with tabs between."
            )
        pairs.append((int(fields[0]), fields[3], fields[4]))
    return pairs


class MRPC(L.LightningDataModule):
    def __init__(
        self, folder: str, name: str = "google-bert/bert-base-cased", batch_size: int = 8, max_length: int = 128
    ):
        super().__init__()
        self.train, self.dev = (read_pairs(Path(folder, f"{part}.tsv").expanduser()) for part in ("train", "dev"))
        self.tokenizer, self.batch_size, self.max_length = AutoTokenizer.from_pretrained(name), batch_size, max_length

    def collate(self, pairs):
        labels, first, second = map(list, zip(*pairs, strict=True))
        batch = self.tokenizer(
            first, second, padding=True, truncation=True, max_length=self.max_length, return_tensors="pt"
        )
        return {**batch, "labels": torch.tensor(labels)}

    def train_dataloader(self):
        return DataLoader(self.train, self.batch_size, shuffle=True, collate_fn=self.collate)

    def val_dataloader(self):
        return DataLoader(self.dev, 4 * self.batch_size, collate_fn=self.collate)


class CLI(LightningCLI):
    def add_arguments_to_parser(self, parser):
        parser.link_arguments("model.name", "data.name")
        parser.link_arguments("model.name", "trainer.strategy.init_args.pretrained")


if __name__ == "__main__":
    CLI(Paraphrases, MRPC, save_config_kwargs={"overwrite": True})
