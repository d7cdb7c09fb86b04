"""Models from other libraries, as they come, give DDP's weights."""

import lightning as L
import numpy as np
import pytest
import torch
from torch.nn import functional as F

from tests.ranks import run
from tests.support import assert_close, ddp, fit, hsdp, rank, weights


class Wrapper(L.LightningModule):
    """Its inputs are noise, and its labels are the batch's tokens."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(0)
        self.model, self.seed = self.build(), seed

    def on_train_start(self):
        torch.manual_seed(self.seed)
        np.random.seed(self.seed)  # Wav2Vec2 draws its masks from numpy.

    def noise(self, *shape):
        generator = torch.Generator().manual_seed(100 * rank() + self.global_step)
        return torch.randn(shape, generator=generator).to(self.device)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.02, momentum=0.9)


class UNet(Wrapper):
    library = "diffusers"

    def build(self):
        return pytest.importorskip(self.library).UNet2DModel(
            sample_size=8,
            block_out_channels=(8, 16),
            layers_per_block=1,
            norm_num_groups=4,
            down_block_types=("DownBlock2D", "AttnDownBlock2D"),
            up_block_types=("AttnUpBlock2D", "UpBlock2D"),
        )

    def training_step(self, batch, index):
        images, noise = self.noise(2, len(batch[0]), 3, 8, 8)
        return F.mse_loss(self.model(images + noise, batch[0]).sample, noise)


class DiT(Wrapper):
    """After its last block, it calls an embedding that lies inside its first."""

    library = "diffusers"

    def build(self):
        return pytest.importorskip(self.library).DiTTransformer2DModel(
            num_attention_heads=2,
            attention_head_dim=8,
            in_channels=3,
            num_layers=3,
            sample_size=8,
            num_embeds_ada_norm=11,
        )

    def training_step(self, batch, index):
        images, noise = self.noise(2, len(batch[0]), 3, 8, 8)
        return F.mse_loss(self.model(images + noise, timestep=batch[0], class_labels=batch[1]).sample, noise)


class ViT(Wrapper):
    library = "timm.models"

    def build(self):
        return pytest.importorskip(self.library).VisionTransformer(
            img_size=8, patch_size=4, num_classes=11, embed_dim=16, depth=3, num_heads=2, drop_path_rate=0.2
        )

    def training_step(self, batch, index):
        return F.cross_entropy(self.model(self.noise(len(batch[1]), 3, 8, 8)), batch[1])


class Wav2Vec2(Wrapper):
    library, layerdrop = "transformers", 0.1  # The library's default.

    def build(self):
        transformers = pytest.importorskip(self.library)
        config = transformers.Wav2Vec2Config(
            vocab_size=12,
            hidden_size=16,
            intermediate_size=24,
            num_hidden_layers=4,
            num_attention_heads=2,
            conv_dim=(8, 8, 8),
            conv_kernel=(4, 3, 3),
            conv_stride=(2, 2, 2),
            num_conv_pos_embeddings=4,
            num_conv_pos_embedding_groups=2,
            mask_time_length=2,
            layerdrop=self.layerdrop,
            ctc_loss_reduction="mean",
        )
        return transformers.Wav2Vec2ForCTC(config)

    def training_step(self, batch, index):
        labels = torch.stack(list(batch), 1) + 1  # Zero is the blank.
        return self.model(self.noise(len(labels), 128), labels=labels).loss


class Wav2Vec2WithoutLayerDrop(Wav2Vec2):
    layerdrop = 0.0


def check(device, build):
    def body():
        found, expected = fit(hsdp(device, 2), build(), 5), fit(ddp(device), build(), 5)
        assert_close(found, expected)
        assert any((expected[name] - first).abs().max() > 1e-3 for name, first in weights(build()).items())

    run(body, 2, deadline=60)


@pytest.mark.parametrize(
    "model", [UNet, DiT, pytest.param(ViT, marks=pytest.mark.quick), Wav2Vec2, Wav2Vec2WithoutLayerDrop]
)
def test_a_librarys_model_matches_ddp_with_default_options(device, model):
    check(device, model)


def test_wav2vec2_matches_ddp_though_ranks_drop_different_layers(device):
    class Dropping(Wav2Vec2):
        layerdrop = 0.5

    check(device, lambda: Dropping(seed=rank()))
