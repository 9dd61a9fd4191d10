"""A run's state on its devices, with the compiled step that advances it."""

import warnings
from typing import Any

import jax
import numpy as np

from gradkit._core import PyTree
from gradkit.train import _nnx
from gradkit.train._history import History
from gradkit.train._inputs import copied
from gradkit.train._loss import Loss
from gradkit.train._model import Model
from gradkit.train._paths import conformed, is_sparse
from gradkit.train._placement import Placement
from gradkit.train._results import Continuation, FitResult
from gradkit.train._rollback import Rollback
from gradkit.train._state import State, StateMaker
from gradkit.train._train_step import NonFinite, Report, TrainStep


class Trainer:
    """Call `hold` to give it a state, and `place` before the first step.

    An argument `example` is a list of one batch, or an empty one if the run has none.
    """

    def __init__(
        self,
        loss: Loss,
        make: StateMaker,
        nonfinite: NonFinite,
        placement: Placement | None,
        earlier: TrainStep | None,
    ) -> None:
        """`earlier` is the step of the run that this one resumes, to be used again if it fits."""
        self._loss, self._make, self._nonfinite = loss, make, nonfinite
        self._given = self._placement = placement
        self.train_step: Any = earlier
        self.key: Any = None
        self._leaves: list[jax.Array] = []
        self._compiled: Any = None
        self._rollback: Rollback | None = None

    @property
    def model(self) -> Model:
        return self.train_step.model

    @property
    def state(self) -> State:
        return self.train_step.structure.unflatten(self._leaves)

    @property
    def is_intact(self) -> bool:
        """False once a step that failed has used up the state."""
        return not self._leaves[-1].is_deleted()

    @property
    def is_multi_process(self) -> bool:
        return self._given is not None and self._given.mesh.is_multi_process

    def hold(
        self,
        params: PyTree,
        opt_state: PyTree,
        carry: PyTree,
        key: Any,
        step: int,
        origin: str = "",
    ) -> None:
        """Takes copies of these values as its state. `origin` is as for `StateMaker`."""
        model, state = self._make(params, opt_state, carry, step, origin)
        key = copied(key, "key")
        leaves, structure = jax.tree.flatten(state)
        new = TrainStep(self._loss, self._make.optimizer, self._nonfinite, model, structure)
        if self.train_step is None or not new.is_same(self.train_step):
            self.train_step = new
        self._leaves, self.key, self._compiled = leaves, key, self.train_step.compiled()
        self._rollback = None

    def place(self, example: list[PyTree]) -> None:
        """Puts the state on the mesh, if there is one."""
        if self._given is None or not example:
            return
        state, batch, errors = self.state, example[0], []
        self._given.require_agreement(
            {"params": state.params, "opt_state": state.opt_state, "carry": state.carry}
            | {"key": self.key, "the first batch": batch}
        )
        for placement in self._given.candidates():
            placed = placement.batch(batch)
            leaves = jax.tree.leaves(placement.state(state, batch))
            key = placement.whole(self.key, "key")
            # Every step then has the same layout, and so has a run that resumes.
            shardings = tuple(leaf.sharding for leaf in leaves)
            compiled = self.train_step.compiled(shardings, placement.replicated)
            try:
                compiled.trace(leaves, placed, key)
            except Exception as error:
                errors.append(error)
                continue
            self._leaves, self.key, self._compiled, self._placement = (
                leaves,
                key,
                compiled,
                placement,
            )
            return
        raise errors[0]

    def go_on_from(self, result: FitResult, step: int, example: list[PyTree]) -> None:
        """Takes the state that a callback has returned."""
        origin, old = "The callback's result.", self.parts()
        # These only check. A checkpoint is restored into the leaves that a run starts with.
        new = _nnx.as_pytree(result.params)
        conformed(new, old["params"], f"{origin}params")
        conformed(result.carry, old["carry"], f"{origin}carry")
        settings: Any = [jax.tree.structure(tree, is_sparse) for tree in (new, old["params"])]
        if self.model.is_nnx and type(new) is type(old["params"]) and settings[0] != settings[1]:
            warnings.warn(
                "gk.fit goes on with a model whose attributes the callback has changed. If it only "
                "called eval() to validate, do that on nnx.clone(run.params). If the change is "
                "meant, make it again in the params that you pass when you resume, since neither "
                "a checkpoint nor resume= restores the attributes of an NNX model.",
                stacklevel=2,
            )
        self.hold(result.params, result.opt_state, result.carry, self.key, step, origin)
        self.place(example)

    def placed(self, batch: PyTree) -> PyTree:
        return batch if self._placement is None else self._placement.batch(batch)

    def step(self, placed: PyTree) -> Report:
        if self.train_step.is_guarded is None and jax.config.values["jax_disable_jit"]:
            self.train_step.is_guarded = True  # the loss may be one that cannot be traced
        elif self.train_step.is_guarded is None:
            self._compiled.trace(self._leaves, placed, self.key)
        if self._rollback is None and not self.train_step.is_guarded:
            self._rollback = Rollback(self.train_step.snapshot, self._leaves)
        self._leaves, report = self._compiled(self._leaves, placed, self.key)
        return report

    def end_group(self) -> None:
        """Marks the steps since the last call as the group that `first_failure` gets next."""
        if self._rollback is not None:
            self._rollback.end_group(self._leaves)

    def first_failure(
        self, batches: list[PyTree], reports: list[Report], skipped: np.ndarray
    ) -> tuple[int, Report] | None:
        """The index and report of the step that ends the run, if a group has one.

        The state is then that from before this step. `skipped` flags the reports with a fault.
        """
        if self._rollback is None:
            ends = (
                i for i in np.flatnonzero(skipped) if self.train_step.ends_run(reports[i].finite)
            )
            return next(((int(i), reports[i]) for i in ends), None)

        def step(leaves: list[jax.Array], index: int) -> list[jax.Array]:
            return self._compiled(leaves, self.placed(batches[index]), self.key)[0]

        if (found := self._rollback.first_failure(list(~skipped), step)) is None:
            return None
        index, self._leaves, fine = found
        before = reports[index].finite[: len(self.train_step.checked)]
        return index, reports[index]._replace(finite=np.append(before, fine))

    def is_finite_on(self, batch: PyTree) -> bool:
        return self.train_step.is_finite(self._leaves, self.placed(batch), self.key)

    def aux_type(self, batch: PyTree) -> PyTree:
        return self._compiled.trace(self._leaves, self.placed(batch), self.key).out_info[1].aux

    def parts(self) -> dict[str, PyTree]:
        """What a checkpoint holds. The next step deletes these arrays."""
        state = self.state
        params = self.model.pytree(self.model.by_position(state.params))
        return {
            "params": params,
            "opt_state": state.opt_state,
            "carry": state.carry,
            "key": self.key,
        }

    def result(self, history: History, final: bool) -> FitResult:
        """The run so far. Unless it is `final`, its state is a copy and its history a view."""
        params, opt_state, carry = self.state[:3] if final else copied(self.state[:3], "state")
        if self._given is not None:
            params, opt_state, carry = self._given.whole((params, opt_state, carry), "state")
        return FitResult(
            params=self.model.whole(self.model.by_position(params)),
            opt_state=opt_state,
            carry=carry,
            losses=history.losses(copy=final),
            aux=history.aux(copy=final),
            skipped=history.skipped(),
            _continuation=Continuation(self.key, self.train_step),
        )
