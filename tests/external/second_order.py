"""The ways in which users take a second derivative of a scalar function `f` at `x` along `v`."""

import jax
import jax.numpy as jnp

import gradkit as gk


def _dot(a, b):
    return sum(jax.tree.leaves(jax.tree.map(lambda x, y: jnp.sum(x * y).real, a, b)))


def _along(hessian, v):
    return jnp.tensordot(hessian, v, v.ndim)


HVPS = {
    "grad of grad": lambda f, x, v: jax.grad(lambda x: _dot(jax.grad(f)(x), v))(x),
    "jvp of grad": lambda f, x, v: jax.jvp(jax.grad(f), (x,), (v,))[1],
    "grad of jvp": lambda f, x, v: jax.grad(lambda x: jax.jvp(f, (x,), (v,))[1])(x),
    "hessian": lambda f, x, v: _along(jax.hessian(f)(x), v),
    "forward_mode": lambda f, x, v: _along(jax.hessian(gk.forward_mode(f))(x), v),
}
