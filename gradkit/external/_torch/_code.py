"""Run a PyTorch function or module, and its derivatives, on NumPy arrays.

No PyTorch graph outlives a call, since JAX may run a backward pass any number of times and in any
order. Each derivative runs the function again, and differentiates that run.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np

from gradkit._core import PyTree, is_inexact, merge, select, tree_like
from gradkit.external._host_function import Attributes
from gradkit.external._torch._chains import Link, differentiable_kernels, evaluate_chain
from gradkit.external._torch._graph import custom_nodes, gradients, leaves, nodes
from gradkit.external._torch._keywords import Concrete, spread
from gradkit.external._torch._module import (
    Replacements,
    given_parameters,
    module_inputs,
    substituted,
)
from gradkit.external._torch._noise import NoiseCheck
from gradkit.external._torch._numpy_code import run_with_arrays
from gradkit.external._torch._second_derivative import misses_terms
from gradkit.external._torch._tensors import (
    Tensor,
    pull_back,
    pytorch,
    recording,
    to_leaf_tensor,
    to_numpy,
    to_tensor,
)

# The results of the function, and those of a derivative, in which None stands for zeros.
Results = tuple[PyTree, list[np.ndarray | None]]


@dataclass(frozen=True)
class Point:
    """The arguments of one call.

    Attributes:
        perturbed: For each leaf of `inputs`, whether some derivative is taken by it.
    """

    inputs: Sequence[PyTree]
    attributes: Attributes
    perturbed: Sequence[bool] = ()

    def tensors(self, arrays: Sequence[np.ndarray]) -> list[Tensor]:
        """Tensors for the leaves. A keyword, such as a loss's weights, may not require grad."""
        count = len(jax.tree.leaves(spread(self.inputs, {})[0]))
        return [
            (to_leaf_tensor if i < count or any(self.perturbed[i : i + 1]) else to_tensor)(x)
            for i, x in enumerate(arrays)
        ]


class TorchCode:
    """A PyTorch function or module and its derivatives, on NumPy arrays."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        self._fn, self._is_module = fn, isinstance(fn, pytorch().nn.Module)
        self._checked, self._trusted = NoiseCheck(), set[frozenset[type]]()

    def __call__(self, /, *inputs: PyTree, **attributes: object) -> PyTree:
        point = Point(inputs, attributes)
        # Without recording, PyTorch would use inference kernels that the derivatives do not.
        with recording(), self._run(point, point.tensors(jax.tree.leaves(inputs))) as (out, given):
            for name in _bypassed(out, given):
                if not pytorch().equal(*given[name]):
                    raise _bypass_error(name)
            return jax.tree.map(to_numpy, out)

    def derivative(
        self, chain: Sequence[Link], point: Point, out: PyTree, vectors: list[np.ndarray]
    ) -> list[np.ndarray | None]:
        """The results of `chain`, for the cotangents or tangents of all its links.

        `out` is the result of the forward pass, which running the function again must reproduce.
        """
        with recording():
            if len(chain) == 1 and chain[0].reverse:
                return self._checked(partial(self._pullback, point, out, vectors), out)
            if len(chain) == 1:
                with suppress(NotImplementedError), pytorch().autograd.forward_ad.dual_level():
                    return self._checked(partial(self._pushforward, point, out, vectors), out)
            with differentiable_kernels():
                custom: set[type] = set()
                found = self._checked(partial(self._chain, chain, point, out, vectors, custom), out)
                if len(chain) > 1 and custom:
                    self._check_second_derivative(point, out, frozenset(custom))
                return found

    @contextmanager
    def _run(self, point: Point, tensors: list[Tensor]) -> Iterator[tuple[PyTree, Replacements]]:
        """Yields the result and the given parameters, which a module holds until the block ends.

        Concrete array keywords are tensors, unless the code needs arrays, as `from_numpy` does, or
        runs with NumPy's and could compute something else with them.
        """
        attributes = point.attributes
        with ExitStack() as stack:

            def attempt(keywords: Attributes) -> tuple[PyTree, Replacements]:
                return stack.enter_context(self._attempt(point.inputs, tensors, keywords))

            if not any(isinstance(x, Concrete) for x in attributes.values()):
                found = attempt(attributes)
            else:
                found = run_with_arrays(attempt, attributes, self._placed)
            yield found

    @contextmanager
    def _attempt(
        self, inputs: Sequence[PyTree], tensors: list[Tensor], attributes: Attributes
    ) -> Iterator[tuple[PyTree, Replacements]]:
        args = tree_like(inputs, tensors)
        if not self._is_module:
            args, keywords = spread(_cloned(args), attributes)
            yield jax.tree.map(_plain, self._fn(*args, **keywords)), {}
            return
        given = given_parameters(self._fn, args[0] if args else None)
        args, keywords = spread(module_inputs(self._fn, _cloned(args[1:])), attributes)
        with substituted(self._fn, given):
            # This refuses the modules whose parameters cannot be replaced, such as scripted ones.
            out = pytorch().func.functional_call(self._fn, {}, args, keywords, tie_weights=False)
            yield jax.tree.map(_plain, out), given

    def _placed(self, x: np.ndarray) -> Tensor:
        tensor = to_tensor(x.copy())
        return module_inputs(self._fn, tensor) if self._is_module else tensor

    def _sources(self, point: Point, arrays: Sequence[np.ndarray]) -> list[Tensor]:
        # Copies, since a module may write to its parameters, and a derivative may run twice.
        return point.tensors([x.copy() for x in arrays] if self._is_module else arrays)

    def _pullback(self, point: Point, out: PyTree, douts: list[np.ndarray]) -> Results:
        arrays = jax.tree.leaves(point.inputs)
        with self._run(point, sources := self._sources(point, arrays)) as (again, given):
            _require_gradient(again)
            grads = pull_back(
                _inexact(again, out),
                douts,
                select(sources, point.perturbed),
                select(arrays, point.perturbed),
                partial(gradients, check=partial(_refuse_bypass, given)),
            )
            return jax.tree.map(to_numpy, again), grads

    def _pushforward(self, point: Point, out: PyTree, tangents: list[np.ndarray]) -> Results:
        forward_ad, flags = pytorch().autograd.forward_ad, point.perturbed
        sources = point.tensors(jax.tree.leaves(point.inputs))
        duals = map(forward_ad.make_dual, select(sources, flags), map(to_tensor, tangents))
        with self._run(point, _cloned(merge(flags, duals, select(sources, flags, False)))) as found:
            again, given = found
            _refuse_bypass(given, again)
            moved = (forward_ad.unpack_dual(y).tangent for y in _inexact(again, out))
            return jax.tree.map(to_numpy, again), [t if t is None else to_numpy(t) for t in moved]

    def _chain(
        self,
        chain: Sequence[Link],
        point: Point,
        out: PyTree,
        vectors: list[np.ndarray],
        custom: set[type],
    ) -> Results:
        """Any derivative. The types of the graph's custom nodes are added to `custom`."""
        sources = self._sources(point, jax.tree.leaves(point.inputs))
        with self._run(point, sources) as (again, given):
            _require_gradient(again)
            _refuse_bypass(given, again)
            custom.update(map(type, custom_nodes(again)))
            args = sources + list(map(to_leaf_tensor, vectors))
            found = evaluate_chain(chain, _inexact(again, out), args)
            return jax.tree.map(to_numpy, again), list(map(to_numpy, found))

    def _check_second_derivative(self, point: Point, out: PyTree, custom: frozenset[type]) -> None:
        @contextmanager
        def run(arrays: list[np.ndarray]) -> Iterator[tuple[list[Tensor], list[Tensor]]]:
            with self._run(point, sources := self._sources(point, arrays)) as (again, _):
                yield sources, _inexact(again, out)

        arrays = jax.tree.leaves(point.inputs)
        if custom not in self._trusted and misses_terms(run, arrays, list(point.perturbed)):
            names = " or ".join(sorted(kind.__name__.removesuffix("Backward") for kind in custom))
            raise RuntimeError(
                "PyTorch's second derivative disagrees with differences of the gradient. The "
                f"backward method of {names} seems to use values that autograd did not record. "
                "Have it compute them with PyTorch, from the inputs and outputs that forward saved."
            )
        self._trusted.add(custom)


def _inexact(tensors: PyTree, out: PyTree) -> list[Tensor]:
    """Those of a run's results that are float or complex in `out`."""
    return select(jax.tree.leaves(tensors), map(is_inexact, jax.tree.leaves(out)))


def _require_gradient(outs: PyTree) -> None:
    if not any(y.requires_grad for y in jax.tree.leaves(outs)):
        raise RuntimeError(
            "No result has a gradient in PyTorch. Look for detach, no_grad or a trip through "
            "NumPy; or, if that is meant, use jax.lax.stop_gradient on the call."
        )


def _cloned(tensors: PyTree) -> PyTree:
    """Copies of the tensors, because autograd lets no function work in place on a leaf."""
    return jax.tree.map(lambda x: x.clone(), tensors)


def _bypassed(outs: PyTree, given: Replacements) -> list[str]:
    """The names of the parameters whose originals went into `outs`, although they were replaced."""
    used = set(map(id, leaves(nodes(outs)))) if given else set()
    return [name for name, (own, _) in given.items() if id(own) in used]


def _refuse_bypass(given: Replacements, outs: PyTree) -> None:
    if names := _bypassed(outs, given):
        raise _bypass_error(names[0])


def _bypass_error(name: str) -> ValueError:
    return ValueError(
        f"The module used its own {name!r}, not the one given, through a closure or a tensor that "
        "was computed from it earlier. Read the parameter from the module in forward."
    )


def _plain(leaf: PyTree) -> PyTree:
    """A plain tuple for a result such as that of `torch.max`, which JAX would take for a leaf."""
    return tuple(leaf) if isinstance(leaf, tuple) else leaf
