"""A physics-informed network for Poisson's equation, whose loss has second derivatives by the input."""

from pina import Trainer
from pina.model import FeedForward
from pina.problem.zoo import Poisson2DSquareProblem
from pina.solver import PhysicsInformedSingleModelSolver as Solver

from benchmarks.libraries.workflows import TWO_CPUS, Result

DDP = "ddp"
HSDP = "lightning_hsdp.HSDPStrategy"


def network():
    return FeedForward(input_dimensions=2, output_dimensions=1, layers=[16, 16])


def run(strategy):
    problem = Poisson2DSquareProblem()
    problem.discretise_domain(60)
    solver = Solver(problem=problem, model=network())
    trainer = Trainer(solver, batch_size=8, train_size=0.8, val_size=0.2, **TWO_CPUS, strategy=strategy(), max_epochs=2)
    trainer.train()

    loaded = Solver.load_from_checkpoint(trainer.checkpoint_callback.best_model_path, problem=problem, model=network())
    points = problem.spatial_domain.sample(16)
    predictions = [each(points).tensor for each in (solver, loaded)]
    return Result(solver.state_dict(), loaded.state_dict(), predictions)
