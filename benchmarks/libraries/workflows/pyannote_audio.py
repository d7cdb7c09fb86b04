"""Voice activity detection with PyanNet, whose last layer is built in `setup`."""

import lightning as L
import numpy as np
import torch
from pyannote.audio import Inference, Model
from pyannote.audio.models.segmentation import PyanNet
from pyannote.audio.tasks import VoiceActivityDetection
from pyannote.core import Annotation, Segment, Timeline
from pyannote.database.protocol import SpeakerDiarizationProtocol
from scipy.io import wavfile

from benchmarks.libraries.workflows import TWO_CPUS, Result, rank

DDP = "ddp"
HSDP = "lightning_hsdp.HSDPStrategy"
SAMPLE_RATE = 16000


class Recordings(SpeakerDiarizationProtocol):
    name = "Noise.SpeakerDiarization.Recordings"

    def train_iter(self):
        speech = Annotation("noise")
        speech[Segment(1, 3)] = "first"
        speech[Segment(5, 7)] = "second"
        yield {
            "uri": "noise",
            "database": "Noise",
            "scope": "file",
            "audio": f"noise{rank()}.wav",
            "annotation": speech,
            "annotated": Timeline([Segment(0, 8)], "noise"),
        }

    development_iter = train_iter


def run(strategy):
    wavfile.write(f"noise{rank()}.wav", SAMPLE_RATE, np.random.randint(-9999, 9999, 8 * SAMPLE_RATE, dtype=np.int16))
    task = VoiceActivityDetection(Recordings(), duration=0.5, batch_size=4, num_workers=0)
    model = PyanNet(task=task, lstm={"hidden_size": 8}, linear={"hidden_size": 8})
    trainer = L.Trainer(**TWO_CPUS, strategy=strategy(), max_epochs=2)
    trainer.fit(model)

    loaded = Model.from_pretrained(trainer.checkpoint_callback.best_model_path)
    audio = {"waveform": torch.randn(1, SAMPLE_RATE), "sample_rate": SAMPLE_RATE}
    predictions = [Inference(each, step=0.25)(audio).data for each in (model, loaded)]
    return Result(model.state_dict(), loaded.state_dict(), predictions)
