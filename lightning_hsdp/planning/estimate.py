"""The arithmetic of a plan: bytes held by a rank and sent by a node, for one shard size."""

from dataclasses import dataclass

from lightning_hsdp.config.settings import ShardingOptions
from lightning_hsdp.planning.activations import Activations
from lightning_hsdp.planning.optimizers import Needs
from lightning_hsdp.planning.weights import Weight
from lightning_hsdp.replica_sync.diloco import DiLoCo
from lightning_hsdp.replica_sync.wire import WIRES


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

    def _sizes(self, shards: int) -> tuple[list[int], list[int], list[int]]:
        """For each unit, in bytes: its gathered weights, their gradients, and the input of its reduce-scatter."""
        padded = [[(w, w.share(shards) * shards) for w in unit if w.sharded] for unit in self.units]
        return (
            [sum(n * w.gathered for w, n in unit) for unit in padded],
            [sum(n * w.gradient for w, n in unit) for unit in padded],
            [sum(n * w.reduced for w, n in unit) for unit in padded],
        )

    def _float32_copy(self, shards: int) -> int:
        """Of a rank's trainable shards, as ``replica_sync`` keeps them. It keeps none with one replica."""
        has_replicas = self.nodes * self.per_node > shards * self.tensor_size
        return has_replicas * 4 * sum(w.share(shards) for unit in self.units for w in unit if w.reduced)

    def host_memory_of_rounds(self, shards: int) -> int:
        """For one rank, while a delayed round is in flight: the state before it and after it, and the weights sent."""
        sync = self.options.replica_sync
        return (2 * _sync_copies(sync) + 1) * self._float32_copy(shards) if getattr(sync, "delay", 0) else 0

    def memory(self, shards: int) -> dict[str, int]:
        """What a rank holds. ``peak`` is less than the sum, because the last three are not largest at once."""
        options, weights = self.options, [weight for unit in self.units for weight in unit]
        trained = [weight for weight in weights if weight.reduced]
        params = sum(w.share(shards) * w.stored for w in weights)
        grads = sum(w.share(shards) * w.stored for w in trained)
        optimizer = sum(needs.state(shards) for needs in self.optimizers)
        stepping = max((needs.temporary(shards, self.gloo) for needs in self.optimizers), default=0)
        if not getattr(options.replica_sync, "delay", 0):
            optimizer += _sync_copies(options.replica_sync) * self._float32_copy(shards)
        if options.cpu_offload:
            params = grads = optimizer = stepping = 0

        (*inner, root), (*inner_grads, root_grad), (*inner_sums, root_sum) = self._sizes(shards)
        unit, unit_grad, unit_sum = (max(sizes, default=0) for sizes in (inner, inner_grads, inner_sums))
        accumulating = self.micro_batches > 1
        kept = sum(inner_sums) + root_sum if accumulating and options.accumulate_unsharded else 0
        idle = root + (0 if options.reshard_after_forward else sum(inner) - unit)
        # A gather has a buffer beside its destination, and gloo copies the buffer of every collective once more.
        buffer, copy = unit * (shards > 1), self.gloo and shards > 1
        prefetched = buffer * options.reshard_after_forward
        exchanging = _exchange_copies(options.replica_sync) * unit_sum // shards
        # In backward: one unit at work, the next being gathered, and the last one's reduce-scatter input.
        working = (
            prefetched
            + unit_sum
            + max(unit + max(unit_grad, prefetched * copy), unit_sum * copy + unit_sum // shards, exchanging)
        )
        late = max(kept, grads if accumulating else grads - unit_sum // shards)
        phases = [
            # Lightning frees the last step's gradients only after this step's forward.
            grads + kept + idle + unit + 2 * buffer + self.activations.forward,
            (kept or grads * accumulating) + idle + working + self.activations.backward,
            late + (idle if kept else root) + root_grad + working,
            max(grads, kept) + max(root + root_grad, root_grad + root_sum, root_sum * (1 + copy)),
            grads + stepping,
        ]
        return {
            "parameters": params,
            "gradients": max(grads, kept),
            "optimizer": optimizer,
            "gathered": max(idle + working, root_grad + root_sum),
            "activations": max(self.activations.forward, self.activations.backward),
            "peak": params + optimizer + max(phases),
        }

    def traffic(self, shards: int) -> dict[str, int]:
        """Bytes that one node's ranks send in an optimizer step, to each other and to other nodes, over rings."""
        options, ranks = self.options, shards * self.tensor_size
        replicas = self.nodes * self.per_node // ranks
        gathered, _, sums = self._sizes(shards)
        once = options.accumulate_unsharded
        gathers = sum(gathered) + (sum(gathered[:-1]) if options.reshard_after_forward else 0)
        gathers *= 1 if once and not options.reshard_after_forward else self.micro_batches
        scatters = sum(sums) * (1 if once else self.micro_batches) * (2 if self.gloo else 1)
        within_group = (shards - 1) / shards * (gathers + scatters)
        within_group += (ranks - 1) / ranks * sum(needs.moved(shards) for needs in self.optimizers)

        sync = options.replica_sync
        wire = WIRES[sync.wire if isinstance(sync, DiLoCo) else sync] if sync else None
        trained = [weight for unit in self.units for weight in unit if weight.reduced]
        share = sum(w.share(shards) * (wire.bytes_per_value if wire else w.reduced) for w in trained)
        across_groups = 2 * (replicas - 1) / replicas * share / (sync.every if isinstance(sync, DiLoCo) else 1)

        copied = sum(w.share(shards) * w.stored for w in trained if w.split_dim is None)
        in_tensor_group = self.activations.sent * self.micro_batches + 2 * (1 - 1 / self.tensor_size) * copied

        # A ring leaves a node once, however many of its ranks are there.
        rings = self._rings_leaving_a_node(ranks) * min(self.tensor_size, self.per_node)
        between = across_groups * min(ranks, self.per_node) + within_group * rings
        between += in_tensor_group * self._rings_leaving_a_node(self.tensor_size)
        if wire and wire.name != "fp32" and replicas > 2 and ranks < self.per_node:  # Half goes all-to-all.
            local_replicas = self.per_node // ranks
            between += across_groups / 2 * (self.per_node * (replicas - local_replicas) / (replicas - 1) - ranks)
        between *= self.nodes > 1
        return {
            "inside_node": round(self.per_node * (within_group + across_groups + in_tensor_group) - between),
            "between_nodes": round(between),
        }

    def _rings_leaving_a_node(self, shards: int) -> int:
        """On the node with most. Groups of 12 on nodes of 8 put two on the second node."""
        ends = [(node * self.per_node, (node + 1) * self.per_node) for node in range(self.nodes)]
        return max(len({edge // shards for edge in edges if edge % shards}) for edges in ends)


def _exchange_copies(sync: str | DiLoCo | None) -> int:
    """Temporary float32 copies of one unit's gradient shard, while it crosses the link.

    An encoding holds the gradient, its flat and padded copies, the error, two decoded rows, their mean and the payloads.
    """
    return 0 if not isinstance(sync, str) else 1 if sync == "fp32" else 8


def _sync_copies(sync: str | DiLoCo | None) -> int:
    """Float32 copies of a rank's trainable shards that a ``replica_sync`` mode keeps."""
    if isinstance(sync, DiLoCo):
        return 1 + bool(sync.outer_momentum) + WIRES[sync.wire].feeds_error_back
    return int(sync is not None and WIRES[sync].feeds_error_back)
