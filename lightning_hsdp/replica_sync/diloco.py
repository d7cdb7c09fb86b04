"""The arguments of DiLoCo. The modules `rounds` and `delayed` run it."""

from dataclasses import dataclass, field

from lightning_hsdp.config import options
from lightning_hsdp.replica_sync.wire import wire_name


@dataclass(frozen=True)
class DiLoCo:
    """A `replica_sync` mode for slow links, in which replicas train independently and synchronize once in each round.

    A round is ``every`` steps of your own optimizer, with gradients averaged only inside each replica. The replicas
    then average the change of their weights, and an outer optimizer, Nesterov SGD, applies it to the weights from which
    the round began. Results differ from those of exact data parallelism. With one replica, this mode does nothing.

    Pass it as ``HSDPStrategy(replica_sync=DiLoCo(every=100))``. ``replica_sync="diloco"`` gives the defaults, and a
    mapping such as ``{"every": 100}`` gives these arguments.

    Args:
        every: The number of optimizer steps in a round, at least 1.
        outer_lr: The outer optimizer's learning rate, above 0. With 1 and no momentum, a round ends with the plain mean
            of the replicas' weights.
        outer_momentum: The outer optimizer's Nesterov momentum, at least 0 and below 1.
        wire: The format in which the change is sent: "fp32", "bf16", "int8" or "int4". The last two carry their
            rounding error over into the next round.
        delay: The number of optimizer steps between sending a round and applying it, below ``every``. The exchange runs
            in the background during those steps, and DiLoCo's state is kept on the host. With 0, training waits for
            the exchange.
        warmup: The number of optimizer steps at the start in which gradients are averaged exactly over all replicas.
            The first round follows them.

    Raises:
        ValueError: If an argument is outside its range.
    """

    every: int = 50
    # With two replicas, 0.7 and 0.6 ended 2.2% above the loss of exact averaging, against 2.5% for 1.0 and 0.3.
    outer_lr: float = 0.7
    outer_momentum: float = 0.6
    wire: str = "fp32"
    delay: int = 0
    warmup: int = field(default=0, kw_only=True)

    def __post_init__(self) -> None:
        options.count("every", self.every)
        if not isinstance(self.outer_lr, int | float) or not 0 < self.outer_lr < float("inf"):
            raise ValueError(f"`outer_lr` must be a number above 0, but is {self.outer_lr!r}.")
        if not isinstance(self.outer_momentum, int | float) or not 0 <= self.outer_momentum < 1:
            raise ValueError(f"`outer_momentum` must be at least 0 and below 1, but is {self.outer_momentum!r}.")
        object.__setattr__(self, "wire", wire_name("wire", self.wire))
        if isinstance(self.delay, bool) or not isinstance(self.delay, int) or not 0 <= self.delay < self.every:
            raise ValueError(
                f"`delay` must be a whole number of at least 0 and below `every` ({self.every}), but is {self.delay!r}."
                " A round is applied before the next one is sent."
            )
        if isinstance(self.warmup, bool) or not isinstance(self.warmup, int) or self.warmup < 0:
            raise ValueError(f"`warmup` must be a whole number of at least 0, but is {self.warmup!r}.")
