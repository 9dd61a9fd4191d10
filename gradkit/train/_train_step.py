"""One training step, as a pure function, and its compiled forms."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.tree_util import keystr

from gradkit._core import PyTree, TreeDef, is_inexact
from gradkit._jaxpr import pointing_to_reverse_mode
from gradkit.sparse import _is_rows as is_rows
from gradkit.train._loss import Loss, Outputs, checked_grads
from gradkit.train._lost_writes import warn_of_lost_writes
from gradkit.train._model import Model
from gradkit.train._optimizers import (
    PER_EXAMPLE,
    advice_on_failure,
    extra_arguments,
    needs_examples,
)
from gradkit.train._overflow import (
    Trained,
    applied,
    applied_by_rows,
    has_rows,
    still_fine,
    unguarded,
    watched,
)
from gradkit.train._rollback import Screen, can_copy
from gradkit.train._state import State

NonFinite = Literal["raise", "skip", "pass"]


class Report(NamedTuple):
    """What the host learns of a step.

    `finite` has the loss first, then each gradient leaf, and then each leaf that the update writes.
    A step that is not guarded leaves out the last of these.
    """

    loss: Any
    finite: Any
    aux: PyTree


@dataclass(eq=False)
class TrainStep:
    """Takes the gradient of a loss, and applies the update.

    Attributes:
        structure: That of the `State`.
        checked, watched: What the entries of `Report.finite` are about, once the step has been
            traced: those from before the update, and those from after it.
        is_guarded: Whether the step itself withholds an update that is not finite, or else leaves
            that to a `Rollback`. It is None until the step has been traced.
    """

    loss: Loss
    optimizer: optax.GradientTransformation
    nonfinite: NonFinite
    model: Model
    structure: TreeDef
    checked: tuple[str, ...] = ()
    watched: tuple[str, ...] = ()
    is_guarded: bool | None = None
    _compiled: dict[Any, Any] = field(default_factory=dict)

    def is_same(self, other: "TrainStep") -> bool:
        def settings(step: TrainStep) -> tuple[Any, ...]:
            return step.optimizer, step.nonfinite, step.model, step.structure

        return self.loss.is_same(other.loss) and settings(self) == settings(other)

    def compiled(self, shardings: tuple[Any, ...] = (), replicated: Any = None) -> Any:
        """`on_leaves`, jitted. On a mesh, pass the sharding of each leaf and of the report."""
        if shardings not in self._compiled:
            options: Any = {"out_shardings": (list(shardings), replicated)} if shardings else {}
            self._compiled[shardings] = jax.jit(self.on_leaves, donate_argnums=0, **options)
        return self._compiled[shardings]

    def on_leaves(self, leaves: list[Array], batch: PyTree, key: Any) -> tuple[list[Array], Report]:
        """The step on the leaves of a state. Flattening a large model takes longer than a call."""
        state, report = self(self.structure.unflatten(leaves), batch, key)
        return jax.tree.leaves(state), report

    def is_finite(self, leaves: list[Array], batch: PyTree, key: Any) -> bool:
        """Whether a step from this state would be finite. The state stays as it is."""
        if "trial" not in self._compiled:
            self._compiled["trial"] = jax.jit(lambda *args: self.on_leaves(*args)[1].finite.all())
        return bool(self._compiled["trial"](leaves, batch, key))

    def snapshot(self, earlier: list[Array], later: list[Array]) -> tuple[list[Array], Array]:
        """A copy of a later state, and whether each watched leaf is still fine in it."""

        def trained(leaves: list[Array]) -> Trained:
            state = self.structure.unflatten(leaves)
            return self.model.trained_tree(self.model.by_position(state.params)), state.opt_state

        def snapshot(old: list[Array], new: list[Array]) -> tuple[list[Array], Array]:
            return [leaf.copy() for leaf in new], still_fine(trained(new), trained(old))

        if "snapshot" not in self._compiled:
            self._compiled["snapshot"] = jax.jit(snapshot)
        return self._compiled["snapshot"](earlier, later)

    def ends_run(self, finite: Any) -> bool:
        """Whether a step with this `Report.finite`, which is not all True, is the last."""
        if self.nonfinite == "pass":
            return not finite[len(self.checked) :].all()
        return self.nonfinite == "raise"

    def __call__(self, state: State, batch: PyTree, key: Array | None) -> tuple[State, Report]:
        key = None if key is None else jax.random.fold_in(key, state.step)
        model, arrays = self.model, self.model.by_position(state.params)
        per_example = needs_examples(state.opt_state)

        def evaluate(trained: PyTree) -> tuple[Array, Outputs]:
            return self.loss(model, arrays | model.from_trained(trained), state.carry, batch, key)

        def differentiate(trained: PyTree) -> tuple[Array, Outputs]:
            if self.loss.returns_grads:
                loss, outputs = evaluate(trained)
                grads = checked_grads(model, outputs.grads, trained, per_example)
            elif per_example:
                raise ValueError(PER_EXAMPLE)
            else:
                gradient = pointing_to_reverse_mode()(jax.value_and_grad(evaluate, has_aux=True))
                (loss, outputs), grads = gradient(trained)
            # JAX's gradient of a complex parameter is the conjugate of the way uphill.
            grads = jax.tree.map(lambda g: jnp.conj(g) if jnp.iscomplexobj(g) else g, grads)
            return loss, outputs._replace(grads=grads)

        old = model.trained_tree(arrays), state.opt_state
        screen = Screen(self.is_guarded is None and self.nonfinite == "raise" and can_copy(state))
        loss, (carry, aux, grads, written) = screen(lambda: differentiate(old[0]))
        if model.is_nnx:
            warn_of_lost_writes(
                model,
                arrays,
                written,
                lambda own: self.loss(model, own, state.carry, batch, key)[0],
            )

        def update() -> tuple[PyTree, Trained]:
            params = model.trained_tree(arrays | written)
            extra = extra_arguments(
                old[1], loss, grads, lambda p: evaluate(p)[0], lambda p: differentiate(p)[1].grads
            )
            optimizer = optax.with_extra_args_support(self.optimizer)
            with advice_on_failure(model, old[1]):
                updates, opt_state = optimizer.update(grads, old[1], params, **extra)
            return updates, (optax.apply_updates(params, updates), opt_state)

        leaves = jax.tree.leaves_with_path(grads, is_leaf=is_rows)
        self.checked = ("the loss", *(f"the gradient of params{keystr(p)}" for p, _ in leaves))
        self.watched = tuple(name for name, _ in watched(old).values())
        passes = self.nonfinite == "pass"
        allowed = state.healthy & (passes | jnp.isfinite(loss))
        by_rows = has_rows(grads)
        new: Any = None if by_rows else screen(lambda: update()[1])
        if self.is_guarded is None:
            # A loss that writes a parameter, as by clipping it, could hide an infinity in it.
            rewrites = not written.keys().isdisjoint(model.trained)
            self.is_guarded = by_rows or rewrites or not screen.is_safe
        if by_rows:
            new, fine, accepted = applied_by_rows(allowed, update, old, grads, passes)
        elif self.is_guarded:
            new, fine, accepted = applied(allowed, new, old, grads, passes)
        else:
            new, fine, accepted = unguarded(new, old, grads)
        trained, opt_state = new
        finite = jnp.append(jnp.isfinite(loss), fine)

        def kept(new: Array, old: Array) -> Array:
            # An optimiser can drop a bad gradient, but not what that step left in a statistic.
            sound = finite.all() | jnp.isfinite(new) if passes and is_inexact(new) else True
            return jnp.where(accepted & sound, new, old)

        arrays |= {i: kept(new, arrays[i]) for i, new in written.items()}
        params = model.stored_tree(arrays | model.from_trained(trained))
        healthy = state.healthy if self.nonfinite == "skip" else accepted
        carry, step = jax.tree.map(kept, carry, state.carry), state.step + healthy.astype("uint32")
        return State(params, opt_state, carry, step, healthy), Report(loss, finite, aux)
