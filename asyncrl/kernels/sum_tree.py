"""Priorities in a binary tree (Schaul et al. 2016, appendix B.2.1).

The tree is [2 leaves, 2]: each node's sum, and its least positive value. Node 1 is the root,
node i has the children 2i and 2i + 1, and the second half holds the leaves.
"""

import numpy as np
from numpy.typing import NDArray

from asyncrl.kernels.jit import Ints, exact_kernel

Doubles = NDArray[np.float64]
SUM, LEAST = range(2)


@exact_kernel
def set_priorities(tree: Doubles, slots: Ints, priorities: Doubles) -> None:
    """Parents are computed afresh, so rounding errors never add up."""
    for i in range(len(slots)):
        node = len(tree) // 2 + slots[i]
        tree[node, SUM] = tree[node, LEAST] = priorities[i]
        while node > 1:
            node //= 2
            tree[node, SUM] = tree[2 * node, SUM] + tree[2 * node + 1, SUM]
            left, right = tree[2 * node, LEAST], tree[2 * node + 1, LEAST]
            tree[node, LEAST] = min(left, right) if left > 0 and right > 0 else left + right


@exact_kernel
def find_slots(tree: Doubles, draws: Doubles) -> Ints:
    """For each draw from [0, 1), the slot at that share of the running sum."""
    slots, leaves = np.empty(len(draws), np.int64), len(tree) // 2
    for i in range(len(draws)):
        node, rest = 1, draws[i] * tree[1, SUM]
        while node < leaves:
            node *= 2
            if rest >= tree[node, SUM] and tree[node + 1, SUM] > 0:
                rest -= tree[node, SUM]
                node += 1
        slots[i] = node - leaves
    return slots
