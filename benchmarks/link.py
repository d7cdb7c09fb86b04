"""Step time, link bytes and memory across a slow link, beside DDP, FSDPStrategy and hand-written FSDP2.

python -m benchmarks.link [suite ...]                    two namespaces on this machine; needs root
torchrun ... -m benchmarks.link --device cuda [suite]    a real cluster, on whatever link it has
"""

import argparse
import os
import statistics
import sys
import time
from dataclasses import dataclass, field
from functools import partial
from unittest import mock

import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from benchmarks import measure, network, waiting
from benchmarks.stock import StockFSDP
from benchmarks.turns import WARM_UP, Run
from examples.gpt import GPT, Block
from lightning_hsdp import DiLoCo, HSDPStrategy, create_device_mesh
from lightning_hsdp.mesh.host import HostGroup

ZERO2 = "HYBRID_SHARD_ZERO2"
STOCK, BY_HAND = "FSDPStrategy, hybrid ZERO2", "hand-written FSDP2"
# Under mixed precision, `FSDPStrategy` gathers every weight in half too.
IN_HALF = {"mixed_precision": {"param_dtype": "bf16", "reduce_dtype": "fp32"}}


@dataclass
class Row:
    name: str
    strategy: object  # Makes a strategy, or is the arguments of the hand-written loop.
    targets: dict = field(default_factory=dict)
    steps: int | None = None


def ours(**options):
    return lambda: HSDPStrategy(auto_wrap_policy=Block, unshard_after_run=False, **options)


def stock(kind):
    return lambda: StockFSDP(
        measure.layout() if "HYBRID" in kind else None, sharding_strategy=kind, auto_wrap_policy={Block}
    )


def default_rows():
    return [
        Row("DDP", DDPStrategy),
        Row("FSDPStrategy, full", stock("FULL_SHARD")),
        Row("FSDPStrategy, hybrid", stock("HYBRID_SHARD")),
        Row(STOCK, stock("_HYBRID_SHARD_ZERO2")),
        Row(BY_HAND, {"reshard": True}),
        Row("HSDPStrategy", ours(), {"against": BY_HAND, "link": 1.02}),
        Row(f"{BY_HAND}, ZERO2", {"reshard": False}),
        Row("HSDPStrategy, ZERO2", ours(sharding_strategy=ZERO2), {"against": f"{BY_HAND}, ZERO2", "link": 1.02}),
    ]


def sync_rows(targets, **options):
    goals = {
        "fp32": {"speed": 1.15, "link": 1.02},
        "bf16": {"speed": 1.35, "link": 0.51},
        "int8": {"speed": 1.5, "link": 0.27},
        "int4": {"link": 0.14},
    }
    return [
        Row(f'`"{wire}"`', ours(sharding_strategy=ZERO2, replica_sync=wire, **options), goal if targets else {})
        for wire, goal in goals.items()
    ]


def suites():
    """Each is its rows, micro-batches, precision, and how many compute times a float32 gradient takes on the link."""
    base = Row(STOCK, stock("_HYBRID_SHARD_ZERO2"))
    plain = Row("HSDPStrategy, ZERO2", ours(sharding_strategy=ZERO2))
    unsharded = Row(
        "`accumulate_unsharded=True`",
        ours(sharding_strategy=ZERO2, accumulate_unsharded=True),
        {"speed": 1.0, "link": 1.02},
    )
    diloco = ours(sharding_strategy=ZERO2, replica_sync=DiLoCo(every=50))
    in_half = partial(ours, sharding_strategy=ZERO2, **IN_HALF)
    few = Row(STOCK, base.strategy, steps=5)
    return {
        "step": (default_rows() + sync_rows(True), 1, "32-true", 1),
        "accumulate": ([*default_rows(), unsharded], 4, "32-true", 1),
        "diloco": ([few, Row("`DiLoCo(every=50)`", diloco, {"speed": 6, "link": 0.021}, 50)], 1, "32-true", 10),
        "unlimited": ([base, plain, *sync_rows(False), Row("`DiLoCo(every=50)`", diloco, steps=50)], 1, "32-true", 0),
        "mixed": ([base, Row(plain.name, in_half()), *sync_rows(False, **IN_HALF)], 1, "bf16-mixed", 1),
        "mixed-accumulate": ([base, Row(unsharded.name, in_half(accumulate_unsharded=True))], 4, "bf16-mixed", 1),
        "mixed-diloco": (
            [few, Row("`DiLoCo(every=50)`", in_half(replica_sync=DiLoCo(every=50)), steps=50)],
            1,
            "bf16-mixed",
            10,
        ),
    }


class Bench:
    def __init__(self, arguments):
        self.arguments, self.device = arguments, arguments.device
        self.before_forward = lambda: None
        self.mesh = create_device_mesh(measure.layout()[1], device_type=self.device)
        self.model_bytes = 4 * sum(param.numel() for param in self.model().parameters())

    def model(self):
        torch.manual_seed(0)
        sizes = self.arguments
        model = GPT(sizes.layers, sizes.width, sizes.width // 64, sizes.context, 1e-4)
        model.register_forward_pre_hook(lambda *_: self.before_forward())
        return model

    def batches(self, steps, micro_batches):
        shape = (self.arguments.batch // micro_batches, self.arguments.context + 1)
        return [(torch.randint(256, shape),) for _ in range(steps * micro_batches)]

    def train(self, strategy, steps, micro_batches, precision, after_step):
        batches = self.batches(steps, micro_batches)
        if isinstance(strategy, dict):
            return self.by_hand(batches, micro_batches, precision, after_step, **strategy)
        trainer = measure.quiet_trainer(
            self.device,
            strategy(),
            max_epochs=1,
            callbacks=[measure.AfterStep(after_step)],
            precision=precision,
            accumulate_grad_batches=micro_batches,
            use_distributed_sampler=False,
        )
        trainer.fit(self.model(), torch.utils.data.DataLoader(batches, batch_size=None))

    def start(self, strategy, steps, micro_batches=1, precision="32-true"):
        return Run(self.device, partial(self.train, strategy, WARM_UP + steps, micro_batches, precision))

    def by_hand(self, batches, micro_batches, precision, after_step, reshard=None, axis=None):
        """A plain loop. With ``reshard=None`` nothing is sharded or sent, which gives the compute floor."""
        model, mixed = self.model().to(self.device), precision == "bf16-mixed"
        if reshard is not None:
            policy = MixedPrecisionPolicy(torch.bfloat16 if mixed else None, torch.float32)
            mesh = self.mesh[axis] if axis else self.mesh
            for block in model.blocks:
                fully_shard(block, mesh=mesh, reshard_after_forward=reshard, mp_policy=policy)
            fully_shard(model, mesh=mesh, mp_policy=policy)
        optimizer = model.configure_optimizers()
        for index, (tokens,) in enumerate(batches):
            last = (index + 1) % micro_batches == 0
            if reshard is not None:
                model.set_requires_all_reduce(last)
            with torch.autocast(self.device, torch.bfloat16, enabled=mixed):
                loss = model.loss((tokens.to(self.device),))
            (loss / micro_batches).backward()
            if last:
                optimizer.step()
                optimizer.zero_grad()
                after_step()

    def suite(self, name, rows, micro_batches, precision, slowness):
        """In each turn, the floor takes a step and sets the link's rate, and then every row takes its share of steps."""
        turns = self.arguments.steps
        floor = self.start({}, WARM_UP + turns, micro_batches, precision)
        runs = {row.name: self.start(row.strategy, row.steps or turns, micro_batches, precision) for row in rows}
        floor.measure(WARM_UP)
        for turn in range(turns):
            if dist.get_rank() == 0:
                print(f"{name}: turn {turn + 1} of {turns}", end="\r", file=sys.stderr, flush=True)
            floor.measure(1)
            rate = self.model_bytes / (slowness * statistics.mean(floor.seconds)) if slowness else None
            network.set_rate(rate)
            for row in rows[:: -1 if turn % 2 else 1]:
                if due := (turn + 1) * (row.steps or turns) // turns - len(runs[row.name].seconds):
                    runs[row.name].measure(due)
        network.set_rate(None)
        for run in (floor, *runs.values()):
            run.advance()
        seconds = {name: statistics.mean(run.seconds) for name, run in runs.items()}
        lines = []
        for row in rows:
            goals, mine = row.targets, seconds[row.name]
            sent = statistics.mean(runs[row.name].bytes) / self.model_bytes
            lines.append([
                row.name,
                f"{mine / statistics.mean(floor.seconds):.2f}",
                measure.verdict(seconds[STOCK] / mine, at_least=goals.get("speed")),
                measure.verdict(mine / seconds[goals["against"]], 1.05) if "against" in goals else "",
                measure.verdict(sent, goals.get("link"), digits=3) if network.is_ours() else "",
            ])  # fmt: skip
        link = f"{8 * rate / 1e6:.0f} Mbit/s" if rate and network.is_ours() else "not limited"
        measure.table(
            f"{name}: {precision}, {micro_batches} micro-batches, model {self.model_bytes / 1e6:.0f} MB, floor {statistics.mean(floor.seconds):.2f} s, link {link}",
            ["", "Step / floor", "Speed-up over stock ZERO2", "Step / hand-written", "Link, model sizes"],
            lines,
        )

    def memory(self):
        """With a model four times as wide and a batch of one, so that activations do not hide the differences."""
        bench = Bench(argparse.Namespace(**{**vars(self.arguments), "width": 4 * self.arguments.width, "batch": 1}))
        diloco = Row("`DiLoCo`", ours(sharding_strategy=ZERO2, replica_sync=DiLoCo(every=1)))
        lines = []
        for row in [*default_rows(), *sync_rows(False), diloco]:
            peak = measure.peak_tensor_bytes(
                self.device, partial(bench.train, row.strategy, 2, 1, "32-true", lambda: None)
            )
            lines.append([row.name, f"{peak / 1e6:.0f}", f"{peak / bench.model_bytes:.2f}"])
        measure.table(f"memory: model {bench.model_bytes / 1e6:.0f} MB", ["", "Peak MB", "Model sizes"], lines)

    def guards(self):
        """The ranks' messages are too short to show in step times, so one step's are recorded and sent again."""
        repeats, floor, run = 200, self.start({}, 4), self.start(ours(), 5)
        floor.measure(4)
        network.set_rate(self.model_bytes / statistics.mean(floor.seconds))
        run.measure(4)
        with mock.patch.object(HostGroup, "maximum", autospec=True, side_effect=HostGroup.maximum) as spy:
            run.advance()
        start = time.perf_counter()
        for message in list(spy.call_args_list) * repeats:
            HostGroup.maximum(*message.args)
        cost, step = (time.perf_counter() - start) / repeats, statistics.mean(run.seconds)
        network.set_rate(None)
        floor.advance()
        run.advance()
        row = [spy.call_count, f"{1000 * cost:.1f}", f"{1000 * step:.0f}", measure.verdict(100 * cost / step, 1)]
        measure.table("guards", ["Messages", "Guards, ms", "Step, ms", "% of a step"], [row])


def main():
    names = [*suites(), *waiting.SUITES, "memory", "guards"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(names)} (default: all)")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    for name, default in {"layers": 6, "width": 128, "context": 64, "batch": 32, "steps": 20, "rounds": 2}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(names):
        parser.error(f"no such suite: {', '.join(unknown)}")
    if "RANK" not in os.environ:
        if arguments.device != "cpu":
            parser.error("start it under torchrun to use GPUs")
        return network.run_on_two_hosts("benchmarks.link", sys.argv[1:])
    measure.start(arguments.device)
    bench = Bench(arguments)
    for name in arguments.suites or names:
        if name in suites():
            bench.suite(name, *suites()[name])
        elif name in waiting.SUITES:
            waiting.SUITES[name](bench)
        else:
            getattr(bench, name)()
    dist.barrier()


if __name__ == "__main__":
    main()
