"""When in a step the ranks that share a batch check what. If no ranks do, none of it does anything."""

from collections.abc import Sequence

from torch import Tensor, nn

from lightning_hsdp._torch.autograd import in_backward
from lightning_hsdp._torch.modules import has_backward_hooks
from lightning_hsdp.engine.protocol.gathers import GatherCoordinator
from lightning_hsdp.mesh.topology import Topology
from lightning_hsdp.parallel.gradients import GradientChecks
from lightning_hsdp.parallel.model import ParallelLayers


class SameBatchChecks:
    """For one model, in the order of a step."""

    def __init__(
        self,
        module: nn.Module,
        layers: ParallelLayers,
        topology: Topology,
        coordinator: GatherCoordinator,
        names: dict[int, str],
    ) -> None:
        self._module = module
        self._parallel_layers = layers
        self._coordinator = coordinator
        self._gradients = GradientChecks(topology, coordinator, names) if topology.shares_batches else None
        if self._gradients and layers.layers:
            layers.axis.before_collective = self._before_collective
            layers.agree = self._agree

    @property
    def has_backward_hooks(self) -> bool:
        """One may read a split weight, of which even an unsharded unit has only a slice."""
        return bool(self._parallel_layers.layers) and has_backward_hooks(self._module)

    def before_batch(self, batch: object) -> None:
        if self._gradients:
            self._parallel_layers.on_next_input = None
            self._gradients.inputs.start_batch(batch)

    def before_call_outside_step(self) -> None:
        if self._gradients and self._parallel_layers.layers:
            self._gradients.inputs.before_drawing("calls the model")
            self._parallel_layers.on_next_input = self._gradients.inputs.check_call

    def _before_collective(self, action: str) -> None:
        """A rank that is in a collective of a split layer cannot join an all-gather that another rank needs."""
        assert self._gradients is not None
        if self._coordinator.serves_in_backward:
            self._coordinator.request_batch_collective(action, is_compared=True)
        elif in_backward():
            if self._parallel_layers.axis.has_split_tensors:
                self._gradients.compare_in_backward(action)
        elif not any(region.is_open for region in self._parallel_layers.regions):  # Its start has had a request.
            self._coordinator.request_batch_collective(action, is_compared=True)

    def _agree(self, has_doubts: bool) -> bool:
        """A recomputation must do what the forward has done."""
        if in_backward():
            return False
        return self._coordinator.request_batch_collective("calls a split module", flag=has_doubts)

    def before_backward(self, loss: Tensor) -> None:
        if self._gradients and self._parallel_layers.layers:
            self._gradients.check_loss(loss, self._parallel_layers)

    def average_unsplit_gradients(self, params: Sequence[Tensor]) -> None:
        if self._gradients:
            self._gradients.merge_gradients(params)

    def finish(self) -> None:
        """Wait for the checks that run on the device."""
        if self._gradients:
            self._gradients.inputs.device_checks.read(wait=True)
