"""What the package knows about transformers and PEFT. Neither is imported unless the model comes from it."""

from lightning_hsdp.weights.huggingface.adapters import initializes, reset_adapters
from lightning_hsdp.weights.huggingface.description import describe, note, restore
from lightning_hsdp.weights.huggingface.models import (
    drops_layers,
    float32_patterns,
    indivisible_classes,
    is_cache,
    is_model,
    is_peft_model,
    outermost,
    tensor_plan,
)
