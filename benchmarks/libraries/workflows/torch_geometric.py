"""Graph classification with a GIN and `LightningDataset`."""

import lightning as L
import torch
import torch.nn.functional as F
from torch_geometric.data.lightning import LightningDataset
from torch_geometric.datasets import FakeDataset
from torch_geometric.nn import GIN, MLP, global_add_pool

from benchmarks.libraries.workflows import TWO_CPUS, Result

DDP = "ddp"
HSDP = "lightning_hsdp.HSDPStrategy"


class Classifier(L.LightningModule):
    def __init__(self, features, classes):
        super().__init__()
        self.save_hyperparameters()
        self.encoder = GIN(features, 16, num_layers=3, dropout=0.1, jk="cat", train_eps=True)
        self.head = MLP([16, 16, classes], norm="batch_norm")

    def forward(self, graphs):
        nodes = self.encoder(graphs.x, graphs.edge_index)
        return self.head(global_add_pool(nodes, graphs.batch))

    def training_step(self, graphs):
        return F.cross_entropy(self(graphs), graphs.y)

    def validation_step(self, graphs):
        self.log("val_loss", F.cross_entropy(self(graphs), graphs.y), batch_size=len(graphs), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


def run(strategy):
    graphs = FakeDataset(num_graphs=48, avg_num_nodes=10, avg_degree=3, num_channels=4, num_classes=3)
    data = LightningDataset(graphs[:32], val_dataset=graphs[32:40], pred_dataset=graphs[40:], batch_size=8)
    model = Classifier(graphs.num_features, graphs.num_classes)
    trainer = L.Trainer(**TWO_CPUS, strategy=strategy(), max_epochs=2)
    trainer.fit(model, data)

    loaded = Classifier.load_from_checkpoint(trainer.checkpoint_callback.best_model_path)
    predictions = trainer.predict(model, data, ckpt_path="best")
    return Result(model.state_dict(), loaded.state_dict(), predictions)
