"""Pretraining the small GPT with Muon for the blocks' matrices, and AdamW for the rest. Nothing here knows of shards.

python -m examples.muon fit --config configs/muon.yaml
"""

import torch

from examples.gpt import CLI, GPT, Text


class MuonGPT(GPT):
    automatic_optimization = False  # Lightning needs this for two optimizers.

    def configure_optimizers(self):
        matrices = [param for param in self.blocks.parameters() if param.ndim == 2]
        rest = [param for param in self.parameters() if all(param is not matrix for matrix in matrices)]
        return (
            torch.optim.Muon(matrices, self.hparams.lr, adjust_lr_fn="match_rms_adamw"),
            torch.optim.AdamW(rest, self.hparams.lr),
        )

    def training_step(self, batch, index):
        self.manual_backward(super().training_step(batch, index))
        for optimizer in self.optimizers():
            optimizer.step()
            optimizer.zero_grad()


if __name__ == "__main__":
    CLI(MuonGPT, Text, save_config_kwargs={"overwrite": True})
