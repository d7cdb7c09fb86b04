"""A job that resumes by itself. With "die", one of its workers is killed once."""

import os
import signal
import sys

import lightning as L
from lightning.pytorch.callbacks import ModelCheckpoint
from torchdata.stateful_dataloader import StatefulDataLoader

from lightning_hsdp import HSDPStrategy
from tests.support import Net, batches, rank, trainer_for, weights


class Die(L.Callback):
    def on_after_backward(self, trainer, module):
        if trainer.global_step == 4 and rank() == 1 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            os.kill(os.getpid(), signal.SIGKILL)


def restartable(folder, *callbacks):
    saving = ModelCheckpoint(folder, save_last=True, every_n_train_steps=3)
    trainer = trainer_for(
        HSDPStrategy(state_dict_type="sharded"), accelerator="cpu", devices=2, callbacks=[*callbacks, saving]
    )
    model = Net(rank(), dropout=0.3, optimizer="adamw")
    trainer.fit(model, StatefulDataLoader(batches(6, rank(), 2), batch_size=None), ckpt_path="last")
    return weights(model)


if __name__ == "__main__":
    restartable(sys.argv[1], *[Die()] * ("die" in sys.argv))
