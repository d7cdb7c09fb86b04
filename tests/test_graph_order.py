"""What a survey says of a graph, against the order in which autograd really runs it."""

import random

import torch

from lightning_hsdp._torch.autograd import next_number, skip_number, survey
from lightning_hsdp.engine.unit_uses import UnitUse, is_in_order, reached_in
from tests.support import beside


def random_graph(chance, share_of_threads):
    """A loss, its leaves, the calls that it was made in, and a list that gets each node's call as that node runs."""
    leaves = [torch.ones(2, requires_grad=True) for _ in range(3)]
    tensors, calls, ran = [leaf * 2 for leaf in leaves[:2]], [], []
    for index in range(4):
        start = next_number()
        for _ in range(chance.randint(1, 3)):
            terms = chance.choice(tensors[-3:]), chance.choice(tensors + leaves)
            if chance.random() < share_of_threads:
                tensors.append(beside(torch.add, *terms, first_number=max(0, start + chance.randint(-20, 20))))
                continue
            if chance.random() < 0.3:
                base = terms[0].clone()
                terms = base[:], terms[1]
                base += 1
            tensors.append(torch.add(*terms))
            tensors[-1].grad_fn.register_prehook(lambda _, index=index: ran.append(index))
        calls.append(UnitUse(None, start, skip_number(), step=0))
    return (tensors[-1] + tensors[-2]).sum(), leaves, calls, ran


def test_a_graph_from_one_thread_is_in_order_and_shows_its_calls_and_leaves():
    with_inversions = 0
    for seed in range(200):
        loss, leaves, calls, ran = random_graph(random.Random(seed), share_of_threads=0)
        graph = survey([loss])
        loss.backward()
        assert is_in_order(graph, calls), seed
        assert reached_in(graph, calls) == [calls[index] for index in sorted(set(ran))], seed
        assert set(graph.filled_by) == {id(leaf) for leaf in leaves if leaf.grad is not None}, seed
        with_inversions += bool(graph.inversions)
    assert with_inversions > 50


def test_a_node_without_a_derivative_is_no_inversion_and_hides_no_leaf():
    leaf = torch.ones(2, requires_grad=True)
    graph = survey([torch.floor_divide(leaf, 0.25).sum()])
    assert graph.inversions == []
    assert set(graph.filled_by) == {id(leaf)}


def test_calls_run_in_reverse_whenever_a_graph_with_threads_is_said_to_be_in_order():
    def check(seed):
        loss, _, calls, ran = random_graph(random.Random(seed), share_of_threads=0.15)
        said = is_in_order(survey([loss]), calls)
        loss.backward()
        return said, ran == sorted(ran, reverse=True)

    # Each on a new thread, whose count the others can catch up with.
    assert {beside(check, seed) for seed in range(300)} == {(True, True), (False, True), (False, False)}
