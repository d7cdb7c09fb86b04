import itertools
import random

from lightning_hsdp.checkpoint.staging import pack


def test_slabs_hold_every_tensor_apart_and_waste_little():
    generator = random.Random(0)
    for _ in range(200):
        kinds = [generator.randrange(2**14, 2**26) for _ in range(generator.randrange(1, 6))]
        sizes = {(index,): generator.choice(kinds) for index in range(generator.randrange(1, 200))}
        slabs = pack(sizes)
        assert sorted(path for _, offsets in slabs for path in offsets) == sorted(sizes)
        for size, offsets in slabs:
            spans = sorted((start, start + sizes[path]) for path, start in offsets.items())
            assert size.bit_count() == 1 and spans[-1][1] <= size and all(start % 16 == 0 for start, _ in spans)
            assert all(end <= start for (_, end), (start, _) in itertools.pairwise(spans))
        assert sum(size for size, _ in slabs) - sum(sizes.values()) < len(slabs) * max(sizes.values())
        assert len(sizes) < 100 or sum(size for size, _ in slabs) < 1.1 * sum(sizes.values())
