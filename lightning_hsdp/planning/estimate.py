"""The arithmetic of a plan: the bytes that a rank holds and that a node sends, for one shard size."""

from dataclasses import dataclass
from typing import NamedTuple

from lightning_hsdp.config.settings import ShardingOptions
from lightning_hsdp.planning.activations import Activations
from lightning_hsdp.planning.optimizers import Needs
from lightning_hsdp.planning.report import MemoryBytes, TrafficBytes
from lightning_hsdp.planning.weights import Weight
from lightning_hsdp.replica_sync.diloco import DiLoCo
from lightning_hsdp.replica_sync.wire import WIRES, EncodedWire, Wire


class _UnitBytes(NamedTuple):
    """A unit's gathered weights, their gradients, and the input of its reduce-scatter."""

    gathered: int
    gradients: int
    reduced: int


@dataclass(frozen=True)
class Estimate:
    """A run, for which `memory` and `traffic` give the bytes at any shard size."""

    units: list[list[Weight]]
    options: ShardingOptions
    nodes: int
    per_node: int
    micro_batches: int
    optimizers: list[Needs]
    activations: Activations
    # Gloo copies what NCCL sends in place, and does a reduce-scatter as an all-reduce.
    gloo: bool
    tensor_size: int = 1

    def replica_size(self, shards: int) -> int:
        """The number of ranks that hold one copy of the model between them."""
        return shards * self.tensor_size

    def replicas(self, shards: int) -> int:
        return self.nodes * self.per_node // self.replica_size(shards)

    @property
    def _weights(self) -> list[Weight]:
        return [weight for unit in self.units for weight in unit]

    @property
    def _trained(self) -> list[Weight]:
        return [weight for weight in self._weights if weight.reduced]

    @property
    def _has_delay(self) -> bool:
        sync = self.options.replica_sync
        return isinstance(sync, DiLoCo) and sync.delay > 0

    def _unit_bytes(self, shards: int) -> list[_UnitBytes]:
        """The root comes last."""
        sizes = []
        for unit in self.units:
            padded = [(weight, weight.share(shards) * shards) for weight in unit if weight.sharded]
            sizes.append(
                _UnitBytes(
                    gathered=sum(elements * weight.gathered for weight, elements in padded),
                    gradients=sum(elements * weight.gradient for weight, elements in padded),
                    reduced=sum(elements * weight.reduced for weight, elements in padded),
                )
            )
        return sizes

    def _float32_copy(self, shards: int) -> int:
        """The bytes of a copy of a rank's trainable shards, as ``replica_sync`` keeps it if there are replicas."""
        if self.replicas(shards) == 1:
            return 0
        return 4 * sum(weight.share(shards) for weight in self._trained)

    def host_memory_of_rounds(self, shards: int) -> int:
        """One rank's bytes while a delayed round is in flight: the state before and after it, and the weights sent."""
        if not self._has_delay:
            return 0
        return (2 * _sync_copies(self.options.replica_sync) + 1) * self._float32_copy(shards)

    def memory(self, shards: int) -> MemoryBytes:
        options = self.options
        params = 0
        grads = 0
        optimizer = 0
        stepping = 0
        if not options.cpu_offload:
            params = sum(weight.share(shards) * weight.stored for weight in self._weights)
            grads = sum(weight.share(shards) * weight.stored for weight in self._trained)
            optimizer = sum(needs.state(shards) for needs in self.optimizers)
            stepping = max((needs.temporary(shards, self.gloo) for needs in self.optimizers), default=0)
            if not self._has_delay:
                optimizer += _sync_copies(options.replica_sync) * self._float32_copy(shards)

        *inner, root = self._unit_bytes(shards)
        largest = _UnitBytes(
            gathered=max((unit.gathered for unit in inner), default=0),
            gradients=max((unit.gradients for unit in inner), default=0),
            reduced=max((unit.reduced for unit in inner), default=0),
        )
        accumulating = self.micro_batches > 1
        # The unsharded sums that `accumulate_unsharded` keeps between micro-batches.
        kept = 0
        if accumulating and options.accumulate_unsharded:
            kept = root.reduced + sum(unit.reduced for unit in inner)
        # The gathered weights of the units that are not running.
        idle = root.gathered
        if not options.reshard_after_forward:
            idle += sum(unit.gathered for unit in inner) - largest.gathered
        # A gather has a buffer beside its destination, and gloo copies the buffer of every collective once more.
        buffer = largest.gathered if shards > 1 else 0
        gloo_copies = int(self.gloo and shards > 1)
        prefetched = buffer if options.reshard_after_forward else 0
        reduced_shard = largest.reduced // shards
        # In backward: one unit at work, the next being gathered, and the last one's reduce-scatter input.
        computing = largest.gathered + max(largest.gradients, prefetched * gloo_copies)
        reducing = largest.reduced * gloo_copies + reduced_shard
        exchanging = _exchange_copies(options.replica_sync) * largest.reduced // shards
        working = prefetched + largest.reduced + max(computing, reducing, exchanging)

        # Lightning frees the last step's gradients only after this step's forward.
        in_forward = grads + kept + idle + largest.gathered + 2 * buffer + self.activations.forward
        early_gradients = kept or (grads if accumulating else 0)
        early_in_backward = early_gradients + idle + working + self.activations.backward
        late_gradients = max(kept, grads if accumulating else grads - reduced_shard)
        late_in_backward = late_gradients + (idle if kept else root.gathered) + root.gradients + working
        reducing_root = max(grads, kept) + max(
            root.gathered + root.gradients, root.gradients + root.reduced, root.reduced * (1 + gloo_copies)
        )
        in_step = grads + stepping
        return {
            "parameters": params,
            "gradients": max(grads, kept),
            "optimizer": optimizer,
            "gathered": max(idle + working, root.gradients + root.reduced),
            "activations": max(self.activations.forward, self.activations.backward),
            "peak": params + optimizer + max(in_forward, early_in_backward, late_in_backward, reducing_root, in_step),
        }

    def traffic(self, shards: int) -> TrafficBytes:
        """Bytes that one node's ranks send in an optimizer step, to each other and to other nodes, over rings."""
        ranks = self.replica_size(shards)
        replicas = self.replicas(shards)
        in_replica = self._sent_in_replica(shards)
        across_replicas = self._sent_across_replicas(shards)
        in_same_batch = self._sent_in_same_batch(shards)

        # A ring leaves a node once, however many of its ranks are there.
        rings = self._rings_leaving_a_node(ranks) * min(self.tensor_size, self.per_node)
        between = across_replicas * min(ranks, self.per_node) + in_replica * rings
        between += in_same_batch * self._rings_leaving_a_node(self.tensor_size)
        is_encoded = isinstance(_wire_of(self.options.replica_sync), EncodedWire)
        if is_encoded and replicas > 2 and ranks < self.per_node:  # Half goes all-to-all.
            local_replicas = self.per_node // ranks
            between += across_replicas / 2 * (self.per_node * (replicas - local_replicas) / (replicas - 1) - ranks)
        if self.nodes == 1:
            between = 0
        return {
            "inside_node": round(self.per_node * (in_replica + across_replicas + in_same_batch) - between),
            "between_nodes": round(between),
        }

    def _sent_in_replica(self, shards: int) -> float:
        """One rank's bytes in a step for all-gathers, reduce-scatters and the optimizers' own collectives."""
        options = self.options
        *inner, root = self._unit_bytes(shards)
        inner_gathers = 2 if options.reshard_after_forward else 1
        gathers = root.gathered + inner_gathers * sum(unit.gathered for unit in inner)
        if options.reshard_after_forward or not options.accumulate_unsharded:
            gathers *= self.micro_batches
        scatters = root.reduced + sum(unit.reduced for unit in inner)
        if not options.accumulate_unsharded:
            scatters *= self.micro_batches
        if self.gloo:
            scatters *= 2
        ranks = self.replica_size(shards)
        for_optimizers = sum(needs.moved(shards) for needs in self.optimizers)
        return (shards - 1) / shards * (gathers + scatters) + (ranks - 1) / ranks * for_optimizers

    def _sent_across_replicas(self, shards: int) -> float:
        """One rank's bytes in a step to the ranks that hold the same shard. A round's are spread over its steps."""
        sync = self.options.replica_sync
        wire = _wire_of(sync)
        share = sum(w.share(shards) * (wire.bytes_per_value if wire else w.reduced) for w in self._trained)
        steps = sync.every if isinstance(sync, DiLoCo) else 1
        replicas = self.replicas(shards)
        return 2 * (replicas - 1) / replicas * share / steps

    def _sent_in_same_batch(self, shards: int) -> float:
        """One rank's bytes in a step to those that share its batch: activations, and gradients of unsplit weights."""
        copied = sum(weight.share(shards) * weight.stored for weight in self._trained if weight.split_dim is None)
        return self.activations.sent * self.micro_batches + 2 * (1 - 1 / self.tensor_size) * copied

    def _rings_leaving_a_node(self, group_size: int) -> int:
        """The number on the node with most. Groups of 12 on nodes of 8 put two on the second node."""
        ends = [(node * self.per_node, (node + 1) * self.per_node) for node in range(self.nodes)]
        return max(len({edge // group_size for edge in edges if edge % group_size}) for edges in ends)


def _wire_of(sync: str | DiLoCo | None) -> Wire | None:
    """None for the default mode, which sends gradients in the dtype that they are reduced in."""
    if sync is None:
        return None
    return WIRES[sync.wire if isinstance(sync, DiLoCo) else sync]


def _exchange_copies(sync: str | DiLoCo | None) -> int:
    """The number of temporary float32 copies of one unit's gradient shard, while the replicas average it.

    An encoding holds the gradient, its flat and padded copies, the error, two decoded rows, their mean and the payloads.
    """
    if not isinstance(sync, str):
        return 0
    return 8 if isinstance(WIRES[sync], EncodedWire) else 1


def _sync_copies(sync: str | DiLoCo | None) -> int:
    """The number of float32 copies of a rank's trainable shards that a ``replica_sync`` mode keeps."""
    wire = _wire_of(sync)
    residuals = int(wire is not None and wire.feeds_error_back)
    if not isinstance(sync, DiLoCo):
        return residuals
    momenta = int(sync.outer_momentum > 0)
    return 1 + momenta + residuals  # The first is the weights from which the round began.
