"""The product of two sparse matrices, from a list of its multiplications."""

from typing import NamedTuple

import numpy as np
from jax import Array

from gradkit.sparse._ops import matching_pairs, segment_sum, take, unique_on_host
from gradkit.sparse._pattern import Pattern, on_device, pattern_of

LEFT, RIGHT, RESULT = range(3)


class ListedProduct(NamedTuple):
    """The scalar multiplications that make up a product, and the `pattern` of its result.

    Multiplication k takes value `entries[LEFT][k]` of the left matrix and value `entries[RIGHT][k]`
    of the right one, and adds their product to value `entries[RESULT][k]` of the result. `counts`
    has the numbers of values of the three.
    """

    pattern: Pattern
    entries: list[Array]
    counts: list[int]

    def gradient(self, missing: int, a: Array, b: Array) -> Array:
        """The values of the `missing` one of the three matrices, from those of the other two."""
        first, second = (own for role, own in enumerate(self.entries) if role != missing)
        terms = take(a, first) * take(b, second)
        return segment_sum(terms, self.entries[missing], (self.counts[missing],))


def listed_product(first: Pattern, second: Pattern) -> ListedProduct:
    """Pairs each entry (i, k) with each entry (k, j), in memory that the shapes do not affect."""
    subject = "A @ B: the number of multiplications is"
    left, right = matching_pairs(first.indices[:, 1], second.indices[:, 0], subject)
    shape = (first.shape[0], second.shape[1])
    pairs = np.stack([first.indices[left, 0], second.indices[right, 1]], 1)
    indices, slots = unique_on_host(pairs, shape)
    entries = [on_device(own) for own in (left, right, slots)]
    return ListedProduct(
        pattern_of(indices, shape), entries, [len(first.indices), len(second.indices), len(indices)]
    )
