"""Adding the cause and the cure to errors that torch words in its own terms."""

from lightning_hsdp.support.messages import WHOLE_MODEL

_HINTS = {
    ("Sharding propagation failed", "sharding strategy registered"): (
        "With HSDPStrategy, an optimizer that runs on shards gets DTensors, and torch cannot run this operation on one."
        " If it comes from the optimizer, pass `optimizer_layout='owners'` or 'whole'."
    ),
    ("DTensor",): (
        "With HSDPStrategy, an optimizer that runs on shards has torch's own DTensors during its step, which do not mix with plain tensors."
        " Call `.full_tensor()` on them, on every rank, or pass `optimizer_layout='owners'` or 'whole'."
    ),
    ("Cannot access data pointer",): (
        "With HSDPStrategy, compiled code gets no pointer to a sharded tensor."
        " If this is an optimizer's kernel, pass `optimizer_layout='whole'`, or 'owners' if it treats each parameter by itself."
        " If it is given a split activation, use the styles 'colwise_gather_output' and 'rowwise_split_input' around it."
    ),
    ("'FacadeTensor' object has no attribute",): (
        "With HSDPStrategy, an optimizer's tensors look plain during its step, unless it is a known one."
        " If it is built for DTensors, pass `optimizer_layout='shards'`."
    ),
    ("invalid python storage", "'DeviceMesh' object has no attribute 'data_ptr'"): (
        f"With HSDPStrategy, this library cannot read a sharded tensor's memory here. {WHOLE_MODEL}"
    ),
    ("Creating a Parameter from an instance of type ShardedTensor",): (
        "With HSDPStrategy, make a parameter from a sharded one's `.data`."
        " Apply `weight_norm` and other parametrizations that replace a weight before the run."
    ),
    ("must have the same dtype",): (
        "With HSDPStrategy, mixed precision gathers weights in half, also for code that turns autocast off."
        " To keep a layer in float32, name it in `ignored_states`."
    ),
    ("modified by an inplace operation",): (
        "With HSDPStrategy and mixed precision, that also happens if a compiled layer's weight changes between a forward and its backward."
        " If one has, make the edit or the optimizer's step after that backward, or do not compile that layer."
    ),
    ("Recomputed values for the following tensors have different metadata",): (
        "With HSDPStrategy and mixed precision, a unit's weights have another dtype outside its call."
        " If you checkpoint `block.forward` or a layer inside a unit from outside, checkpoint `block` itself instead."
    ),
    ("setStorage", "storage of size 0", "data is not allocated", "storage that is not resizable"): (
        "With HSDPStrategy, a unit's weights are freed after its forward and its backward, and something still uses their memory."
        " In a `forward`, take `.clone()` of a weight or of a view of it before you keep it or give it to numpy."
    ),
}

_WITH_SPLIT_LAYERS = {
    ("Sizes of tensors must match", "must match the size of tensor", "must have same reduction dim"): (
        "With `tensor_parallel_size`, a transformers model computes on this rank's heads and features, which do not fit a whole tensor such as a tuned prefix."
        " If that is the cause, pass the model's `tp_plan` as `tensor_parallel_plan`."
        " Torch's own styles also need sizes that divide evenly."
    ),
    ("is invalid for input of size",): (
        "With `tensor_parallel_size`, a split activation has the whole tensor's shape."
        " If you have divided a number of heads by the size of the tensor axis, leave that out."
    ),
}


def add_hint(error: BaseException, splits_layers: bool = False) -> None:
    """Appends to the error's message the first hint for which it contains one of the phrases."""
    if len(error.args) != 1 or not isinstance(error.args[0], str):
        return
    text = error.args[0]
    hints = _HINTS | _WITH_SPLIT_LAYERS if splits_layers else _HINTS
    for phrases, hint in hints.items():
        if any(phrase in text for phrase in phrases):
            error.args = (f"{text}\n{hint}",)
            return
