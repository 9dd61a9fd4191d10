"""`external.from_torch`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradkit._jaxpr import tree_like
from gradkit.external._function import HostFunction, HostOp
from gradkit.external._layout import has_gradient
from gradkit.external._tensors import pull_back, pytorch, recording, to_numpy, to_tensor, watched
from gradkit.external._threads import Locked

# A module's parameters are swapped during a call, and forward mode's levels are global.
_TORCH = Locked()


class TorchOp(HostOp):
    """An op that runs PyTorch code."""

    _module: Any = None

    @property
    def params(self) -> dict[str, jax.Array]:
        """Copies of the module's trainable parameters as they are now, by name."""
        if self._module is None:
            raise AttributeError(f"{self.name} is a function, not a module, so it has no params.")

        def copies() -> dict[str, np.ndarray]:
            named = self._module.named_parameters()
            return {name: to_numpy(p).copy() for name, p in named if p.requires_grad}

        return jax.tree.map(jnp.asarray, _TORCH.run(copies))


def from_torch(fn: Callable[..., Any], *, out_like: Any = None, name: str | None = None) -> TorchOp:
    """An op that runs a PyTorch function or module, with PyTorch's derivatives in both modes.

    The backward pass runs `fn` again, so it must give the same result each time. One that does
    not, such as a module with dropout in training mode, is an error there.

    Args:
        fn: A function of pytrees of tensors, whose keyword arguments are static. Or a
            `torch.nn.Module`: then the op is called as `f(params, *inputs)`, and `f.params` is a
            dict of the trainable parameters. The module and its buffers are never changed.
        out_like: As for `external.function`. Without it, shapes come from one trial call.
        name: For errors; by default that of the function, or the module's class.
    """
    if not callable(fn):
        raise TypeError(f"from_torch takes a function or a module, but got {fn!r}.")
    module = fn if isinstance(fn, pytorch().nn.Module) else None
    code = _TorchCode(fn if module is None else partial(_call_module, module))
    name = name or getattr(fn, "__name__", type(fn).__name__)
    op = TorchOp(HostFunction(name, _TORCH, code, code.bprop, code.jvp, out_like).definition())
    op._module = module
    return op


def _call_module(module: Any, params: Any = None, /, *inputs: Any, **attributes: Any) -> Any:
    """Runs the module on its own device and in its own precision."""
    own = dict(module.named_parameters())
    if not isinstance(params, dict):
        raise TypeError("An op made from a module takes its parameters first: f(f.params, x).")
    for name, value in params.items():
        if name not in own:
            raise ValueError(f"The module has no parameter {name!r}. It has {list(own)}.")
        if value.shape != own[name].shape:
            raise ValueError(
                f"The parameter {name!r} has shape {tuple(own[name].shape)}, but was given "
                f"{tuple(value.shape)}."
            )
    if like := [p for p in own.values() if p.is_floating_point()][:1]:
        device, dtype = like[0].device, like[0].dtype
        inputs = jax.tree.map(
            lambda x: x.to(device, dtype if x.is_floating_point() else None), inputs
        )
    tensors = {name: value.to(own[name]) for name, value in params.items()}
    tensors |= {name: buffer.clone() for name, buffer in module.named_buffers()}
    return pytorch().func.functional_call(module, tensors, inputs, attributes)


class _TorchCode:
    """A PyTorch function and its derivatives, on NumPy arrays."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        self._fn = fn

    def _run(self, inputs: Any, tensors: Sequence[Any], attributes: dict[str, Any]) -> Any:
        # Clones, since autograd lets no function work in place on a leaf.
        args = tree_like(inputs, [x.clone() for x in tensors])
        return jax.tree.map(_plain, self._fn(*args, **attributes))

    def __call__(self, /, *inputs: Any, **attributes: Any) -> Any:
        # Recording here too keeps PyTorch off the other kernels that it has for inference.
        with recording():
            out = self._run(inputs, list(map(watched, jax.tree.leaves(inputs))), attributes)
            return jax.tree.map(to_numpy, out)

    def bprop(self, /, *args: Any, **attributes: Any) -> Any:
        inputs, (out, dout) = args[:-2], args[-2:]
        with recording():
            arrays = jax.tree.leaves(inputs)
            again = self._run(inputs, sources := list(map(watched, arrays)), attributes)
            _check_repeated(again, out)
            if not any(y.requires_grad for y in jax.tree.leaves(again)):
                raise RuntimeError(
                    "No result has a gradient in PyTorch. Look for detach, no_grad or a trip "
                    "through NumPy; or, if that is meant, use jax.lax.stop_gradient on the call."
                )
            return tree_like(inputs, pull_back(again, dout, sources, arrays))

    def jvp(self, inputs: Any, tangents: Any, out: Any, /, **attributes: Any) -> Any:
        forward_ad = pytorch().autograd.forward_ad

        def dual(x: np.ndarray, t: np.ndarray) -> Any:
            return forward_ad.make_dual(watched(x), to_tensor(t)) if has_gradient(x) else watched(x)

        def tangent(y: Any) -> Any:
            found = forward_ad.unpack_dual(y).tangent
            return None if found is None else to_numpy(found)

        with recording(), forward_ad.dual_level():
            duals = jax.tree.leaves(jax.tree.map(dual, inputs, tangents))
            again = self._run(inputs, duals, attributes)
            _check_repeated(again, out)
            return jax.tree.map(tangent, again)


def _plain(leaf: Any) -> Any:
    """JAX does not see that the result of `torch.max` and its like is a tuple."""
    return tuple(leaf) if isinstance(leaf, tuple) else leaf


def _check_repeated(again: Any, out: Any) -> None:
    for tensor, old in zip(jax.tree.leaves(again), jax.tree.leaves(out), strict=True):
        if not has_gradient(old) or np.array_equal(new := to_numpy(tensor), old):
            continue
        wide = np.complex128 if old.dtype.kind == "c" else np.float64
        a, b = new.astype(wide), old.astype(wide)
        # Threads may add in another order, and JAX may hold fewer digits.
        slack = float(jnp.finfo(old.dtype).eps) ** 0.5 * np.abs(b[np.isfinite(b)]).max(initial=0)
        if not np.allclose(a, b, rtol=0, atol=slack, equal_nan=True):
            raise RuntimeError(
                "The same inputs gave another result, so the derivative would be of another "
                "function. For dropout, call module.eval(). Pass any other noise as an input."
            )
