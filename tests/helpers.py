"""What many tests need."""

import chex
import jax
import jax.numpy as jnp
import numpy as np

_REMAT3, _CUSTOM_VJP3 = (jax.config.values.get(flag) for flag in ("jax_remat3", "jax_custom_vjp3"))
# JAX then refuses a Hessian through a checkpoint of any custom_vjp, as test_next_jax.py shows.
REMAT3_ALONE = _REMAT3 and not _CUSTOM_VJP3
# Forward mode through a custom_vjp op then gets JAX's error, which does not name the op.
REMAT3_AND_CUSTOM_VJP3 = _REMAT3 and _CUSTOM_VJP3


def normal(rng, *shape, scale=1.0):
    return jnp.asarray(rng.normal(size=shape) * scale, jnp.float32)


def assert_close(got, want, tolerance=1e-4):
    """Alike in structure and type, finite, and equal relative to each leaf's largest entry."""
    chex.assert_trees_all_equal_structs(got, want)
    for (path, a), b in zip(jax.tree.leaves_with_path(got), jax.tree.leaves(want), strict=True):
        a, b, name = jnp.asarray(a), jnp.asarray(b), jax.tree_util.keystr(path)
        chex.assert_equal_shape([a, b], custom_message=name)
        chex.assert_equal(a.dtype, b.dtype, custom_message=name)
        if jnp.issubdtype(a.dtype, jax.dtypes.prng_key):
            a, b = jax.random.key_data(a), jax.random.key_data(b)
        a, b = np.asarray(a).astype(complex), np.asarray(b).astype(complex)
        assert np.isfinite(b).all(), name
        scale = max(np.abs(b).max(initial=0), 1e-2)
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * scale, err_msg=name)


def score(tree):
    """A nonlinear scalar in which every float entry of `tree` counts, each with its own weight."""
    leaves = [x for x in jax.tree.leaves(tree) if jnp.issubdtype(x.dtype, jnp.inexact)]
    terms = [
        jnp.sin(x.ravel() / 2 + np.arange(x.size, dtype="f") + i) for i, x in enumerate(leaves)
    ]
    return sum((term.sum().real for term in terms), jnp.float32(0))


def default_jit(fn):
    """`jax.jit` on XLA's usual code generator, which conftest.py trades for a quicker one."""
    traded = jax.__version_info__ < (0, 11)
    return jax.jit(fn, compiler_options={"xla_cpu_use_fusion_emitters": True} if traded else None)


def temp_bytes(fn, *args):
    return jax.jit(fn).lower(*args).compile().memory_analysis().temp_size_in_bytes


def x64():
    return jax.enable_x64() if hasattr(jax, "enable_x64") else jax.experimental.enable_x64()
