"""Bad input names its cause."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse

from gradkit import sparse


@pytest.mark.parametrize(
    "build",
    [sparse.make_sparse_tensor, sparse.SparseTensor, sparse.DynamicTensor, sparse.sparse_to_dense],
)
@pytest.mark.parametrize(
    ("indices", "values", "shape", "message"),
    [
        ([[0, 0], [1, -1]], [1, 2], (2, 3), r"Entry 1 .* \[1, -1\].* -1 on axis 1 is negative"),
        ([[2, 0]], [1], (2, 3), r"Entry 0 .* 2 on axis 0 is out of range for size 2"),
        ([[2, 3]], [1], (2, 3), "out of range.*padding"),
        ([[2**32, 0]], [1], (2, 3), "4294967296 on axis 0 is out of range"),
        ([[2**70, 0]], [1], (2, 3), "too large"),
        ([[0, 0], [0, 1.5]], [1, 2], (2, 3), r"integers.*float64.*\[1, 1\] is 1.5"),
        ([[True, False]], [1], (2, 3), "integers.*bool"),
        ([[0, 0], [1]], [1, 2], (2, 3), "rectangular"),
        ([[0, 0, 1], [0, 1, 1]], [1, 2, 3], (2, 3), r"\(nnz, 2\).*\(2, 3\). Transpose it"),
        ([[0, 0]], [1, 2], (2, 3), r"values must have shape \(1,\).*\(2,\)"),
        ([[0, 0]], ["a"], (2, 3), "values must be numbers"),
        ([[0, 0]], [1e300], (2, 3), "Entry 0 of values is 1e.300.*float32"),
        ([[0, 0]], [2**40], (2, 3), "does not fit in int32"),
        ([[0, 0]], [1], (2, 2**31), "Axis 1 .* too large: int32"),
        ([[0, 0]], [1], (2, -3), "negative size"),
        ([[0, 0]], [1], (2.0, 3), "sequence of integers"),
    ],
)
def test_bad_parts(build, indices, values, shape, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build(indices, values, shape)


def broken_csr():
    matrix = scipy.sparse.eye_array(3, format="csr")
    matrix.indptr[1] = 1000
    return matrix


def dynamic(a):
    return sparse.DynamicTensor(a.indices, a.values, a.shape)


MISUSES = {
    r"\(2, 3\), so x must be \(3,\).*\(2, 3\)": lambda a: a @ jnp.ones((2, 3)),
    r"x must be \(..., 2\).*\(3,\)": lambda a: jnp.ones(3) @ a,
    r"but has shape \(\)": lambda a: a @ 2.0,
    "one sparse operand": lambda a: a @ a.to_scipy().T,
    r"sparse matrix, but got shape \(2, 2, 2\)": lambda a: sparse.from_dense(np.ones((2,) * 3)) @ 1,
    r"must be \(2, k\) and \(k, 3\)": lambda a: sparse.sampled_matmul(a, jnp.eye(2), jnp.eye(3)),
    "takes a SparseTensor": lambda a: sparse.get_values(np.ones(2)),
    r"values must have shape \(1,\)": lambda a: a.with_values(jnp.ones(2)),
    "Use jax.vmap": lambda a: jax.tree.map(lambda v: v[None], a) @ jnp.ones(3),
    "todense": np.asarray,
    "dense_shape must be known": lambda a: jax.jit(sparse.make_sparse_tensor)([[0]], [1], (2,)),
    "use DynamicTensor": lambda a: jax.jit(lambda i: sparse.SparseTensor(i, [1], (2,)))([[0]]),
    "from_dense needs to know": lambda a: jax.jit(sparse.from_dense)(jnp.ones(2)),
    "SciPy needs concrete values": lambda a: jax.jit(lambda a: a.to_scipy())(a),
    "nnz is 0, but there are 1": lambda a: sparse.DynamicTensor(a.indices, [1], a.shape, nnz=0),
    "default must be a scalar": lambda a: sparse.sparse_to_dense([[0]], [1], (2,), jnp.ones(2)),
    r"indptr\[1\] is 2 and the next is 1": lambda a: sparse.from_csr([0, 2, 1], [0], [1], (2, 2)),
    "from 0 to the number of entries, 1": lambda a: sparse.from_csr([0, 2], [0], [1], (1, 2)),
    r"indptr \(2,\)": lambda a: sparse.from_csr([0, 1], [0], [1], (2, 2)),
    "is -1, which is negative": lambda a: sparse.from_csr([0, 1], [-1], [1], (1, 2)),
    "is 7, which": lambda a: jax.jit(lambda p: sparse.from_csr(p, [7], [1], (1, 2)))([0, 1]),
    "indptr must not decrease": lambda a: sparse.from_scipy(broken_csr()),
    r"A \+ B.*\(2, 3\).*\(3, 2\)": lambda a: a + a.T,
    r"A \* B.*\(2, 3\).*\(3, 2\)": lambda a: a * a.T,
    r"A @ B.*\(2, 3\), so B must have 3 rows.*\(2, 3\)": lambda a: a @ a,
    "both patterns to be known.*DynamicTensor": lambda a: a @ dynamic(a).T,
    r"x - A: x has shape \(3, 2\).*\(2, 3\)": lambda a: np.ones((3, 2)) - a,
    r"\(2,\).*\(2, 3\).*x\[:, None\]": lambda a: a / a.sum(1),
    r"gather.*\(1, 2, 3\).*\(2, 3\)": lambda a: sparse.gather(a, jnp.ones((1, 2, 3))),
    "divide by B's zeros": lambda a: a / a,
    "coo_array. Convert it": lambda a: a + a.to_scipy(),
    "array of numbers, but got None": lambda a: a * None,
    r"axis 2 is out of range for the shape \(2, 3\)": lambda a: a.sum(2),
    "twice": lambda a: a.sum((1, -1)),
    "axis must be an integer": lambda a: sparse.softmax(a, None),
    "one axis": lambda a: sparse.softmax(a, (0, 1)),
    "real values": lambda a: sparse.softmax(a * 1j),
    "name each axis": lambda a: a.transpose([1]),
    "Index 3 is out of range for axis 1": lambda a: a[:, [0, 3]],
    "Index -3 is out of range for axis 0": lambda a: a[-3],
    "too many parts": lambda a: a[0, 0, 0],
    "new axis": lambda a: a[None],
    r"A\[rows\]\[:, columns\]": lambda a: a[[0, 1], [1, 0, 1]],
    r"2 booleans, but got bool of shape \(3,\)": lambda a: a[np.ones(3, bool)],
    "but got float64": lambda a: a[0.5],
    "axis 0 is traced": lambda a: jax.jit(lambda i: a[i:])(0),
    "needs a column": lambda a: sparse.fill_empty_rows(a[:, :0]),
    r"indices\[1\] is 2.*2 rows": lambda a: sparse.segment_reduce(jnp.ones(2), [0, 2], [0, 0]),
    r"segment_ids\[0\] is -1": lambda a: sparse.segment_reduce(jnp.ones(2), [0], [-1]),
    r"\(2,\), \(1,\) and \(2,\)": lambda a: sparse.segment_reduce(jnp.ones(2), [0], [0, 0]),
    "mode must be": lambda a: sparse.segment_reduce(jnp.ones(2), [0], [0], mode="median"),
    "Pass num_segments": lambda a: jax.jit(sparse.segment_reduce)(jnp.ones(2), [0], [0]),
}


@pytest.mark.parametrize("message", MISUSES)
def test_misuse(message):
    with pytest.raises((IndexError, TypeError, ValueError), match=message):
        MISUSES[message](sparse.make_sparse_tensor([[0, 1]], [1.0], (2, 3)))
