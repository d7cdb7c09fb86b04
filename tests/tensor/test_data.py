"""A tensor group works on one batch, which counts once."""

import lightning as L
import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import BasePredictionWriter, EarlyStopping
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, TensorDataset

from tests.adapters.ways import fabric_for
from tests.ranks import launch, run
from tests.support import VOCAB, assert_close, loader, rank, single, weights
from tests.tensor.support import LENGTH, PLAN, Transformer, alone, batches, split, tokens

OPTIONS = {"tensor_parallel_size": 2, "tensor_parallel_plan": PLAN, "timeout": 60}


class Noise(Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return torch.randint(VOCAB, (LENGTH,)), torch.full((LENGTH,), index)


def test_a_tensor_group_gets_the_same_samples_though_each_rank_has_its_own_seed():
    class Keeping(Transformer):
        def training_step(self, batch, index):
            seen.append(torch.stack(batch))
            return self.loss(batch)

    def body():
        L.seed_everything(rank() % 2, workers=True)
        data = DataLoader(Noise(), 2, shuffle=True, num_workers=1)
        split("cpu", use_distributed_sampler=True).fit(Keeping(seed=None), data)
        return torch.cat(seen, 1)

    seen = []
    first, second, third, fourth = run(body)
    assert first.equal(second) and third.equal(fourth) and not first[0].equal(third[0])
    assert sorted(torch.cat([first[1], third[1]])[:, 0].tolist()) == list(range(8))


def test_metrics_and_predictions_count_each_sample_once_in_uneven_evaluation(device):
    class Counting(Transformer):
        def __init__(self):
            super().__init__()
            self.total = torchmetrics.SumMetric()

        def validation_step(self, batch, index):
            super().validation_step(batch, index)
            self.total(batch[0].sum().float())
            self.log_dict({"total": self.total, "rows": float(len(batch[0]))}, sync_dist=True, reduce_fx="sum")

        def on_validation_end(self):
            self.gathered = self.all_gather(torch.tensor(rank() // 2)).tolist()

    class Writer(BasePredictionWriter):
        def write_on_batch_end(self, trainer, module, prediction, indices, *_):
            written["batch"] += indices

        def write_on_epoch_end(self, trainer, module, predictions, indices):
            written["epoch"] += [index for batch in indices[0] for index in batch]

    def body():
        model, own = Counting(), batches(3, is_alone=True)[rank() // 2 :: 2]
        metrics = split(device).validate(model, loader(own), verbose=False)
        trainer = split(device, callbacks=[Writer("batch_and_epoch")], use_distributed_sampler=True)
        return metrics, model.gathered, trainer.predict(model, DataLoader(rows, 2)), written

    rows, written = TensorDataset(tokens(1)[0, 0, :5]), {"batch": [], "epoch": []}
    metrics, gathered, predictions, written = zip(*run(body), strict=True)
    expected = single(device).validate(model := Counting(), loader(batches(3, is_alone=True)), verbose=False)
    assert_close(list(metrics), [expected] * 4)
    assert gathered == ([0, 1],) * 4 and predictions[1] == predictions[3] == []
    assert_close(torch.cat(predictions[0] + predictions[2]), model.cpu()(rows.tensors[0][[0, 2, 4, 1, 3]]))
    assert [each["batch"] for each in written] == [each["epoch"] for each in written] == [[0, 2, 4], [], [1, 3], []]


def test_early_stopping_hears_every_rank():
    def body():
        trainer = split("cpu", max_epochs=9, callbacks=[EarlyStopping("loss", min_delta=9, patience=1)])
        trainer.fit(Transformer(), loader(batches(1)), loader(batches(1)))
        decide = trainer.strategy.reduce_boolean_decision
        return trainer.current_epoch, decide(True), decide(rank() != 3), decide(rank() == 3, all=False)

    assert run(body) == [(2, True, False, True)] * 4


def other_labels(data):
    return [*data[:5], (data[5][0], data[5][1].roll(rank() // 3, 0)), *data[6:]]


@pytest.mark.parametrize(
    ("change", "stage"),
    [
        (other_labels, "fit"),
        (lambda data: [(x[rank() == 3 :], y[rank() == 3 :]) for x, y in data], "fit"),
        (lambda data: data[: 2 - (rank() == 3)], "validate"),
    ],
)
def test_different_batches_in_a_tensor_group_are_an_error_on_every_rank(device, change, stage):
    job = launch(lambda: getattr(split(device), stage)(Transformer(), loader(change(batches(6)))), deadline=50)
    assert all(job.codes) and all("tensor group must get the same batch" in log for log in job.logs), str(job)


def test_fabric_splits_the_model_that_the_plan_is_for(device):
    def body():
        fabric, model = fabric_for(device, 2, OPTIONS), Transformer()
        other = fabric.setup(torch.nn.Linear(3, 3))
        wrapped, optimizer = fabric.setup(model, model.configure_optimizers())
        rows = TensorDataset(*tokens().transpose(0, 1).flatten(1, 2))
        for x, y in fabric.setup_dataloaders(DataLoader(rows, 6)):
            optimizer.zero_grad()
            fabric.backward(F.cross_entropy(wrapped(x).flatten(0, 1), y.flatten()))
            fabric.clip_gradients(wrapped, optimizer, max_norm=0.3)
            optimizer.step()
        other(torch.ones(3, device=fabric.device))
        return weights(model), fabric.all_reduce(torch.ones((), device=fabric.device), reduce_op="sum").item()

    assert_close(run(body)[1], (alone(device, Transformer(), gradient_clip_val=0.3), 2.0))


def test_the_host_never_waits_in_a_steady_step(sim):

    class Counting(L.Callback):
        def on_train_batch_end(self, *_):
            from tests.simulator import timeline

            waits.append(timeline.syncs.copy())

    def body():
        data = [[tensor.to(f"sim:{rank()}") for tensor in batch] for batch in batches(7)]
        split(sim, gradient_clip_val=0.3, callbacks=[Counting()], enable_checkpointing=False).fit(
            Transformer(), loader(data)
        )
        return bool(waits[0]), dict(waits[6] - waits[4])

    waits = []
    assert run(body) == [(True, {})] * 4
