"""A folder of checkpoints, which Orbax writes and reads."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from typing import Any, Self

import jax
import numpy as np

from gradkit.train._lock import claimed
from gradkit.train._processes import in_any_process

_KEPT = 2


class Store:
    """Each checkpoint is a folder `fit_<step>`. Orbax knows which of them are whole.

    In an object store a folder exists only while it has files, so none is assumed to exist.
    """

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        try:
            import orbax.checkpoint as orbax
            from etils import epath
        except ImportError as error:
            raise ImportError(
                "Checkpoints need Orbax: pip install 'gradkit[checkpoint]'."
            ) from error
        text = os.fspath(directory)
        self._orbax = orbax
        self.root = epath.Path(text if "://" in text else os.path.abspath(os.path.expanduser(text)))
        if self.root.exists() and not self.root.is_dir():
            raise NotADirectoryError(f"checkpoint_dir must be a folder, but {self.root} is a file.")
        self._known: set[int] = set()  # the steps that this run found or wrote

    @contextmanager
    def reserved(self) -> Iterator[Self]:
        """Keeps other runs out. Process 0 does so for all processes of this run."""
        if "://" not in str(self.root):
            self.root.mkdir(parents=True, exist_ok=True)  # for the lock
        with nullcontext(True) if jax.process_index() else claimed(str(self.root)) as free:
            if in_any_process(not free):
                raise ValueError(
                    f"Another run of gk.fit is using {self.root}, which was left as it is. Wait "
                    "for that run to end, or use another checkpoint_dir."
                )
            self._known = set(self.steps())
            yield self

    def path(self, step: int) -> Any:
        return self.root / f"fit_{step}"

    def steps(self) -> list[int]:
        """The steps of the whole checkpoints, in order."""
        names = self._orbax.step.standard_name_format(step_prefix="fit")
        return sorted(found.step for found in names.find_all(self.root) if found.step)

    def record(self, step: int) -> Any:
        """Reads no array, so that a checkpoint of any format can be refused by name."""
        try:
            return json.loads((self.path(step) / "record" / "metadata").read_bytes())
        except (OSError, ValueError) as error:
            raise self.damaged(step, f"Reading its record failed: {error}") from error

    def arrays(self, step: int, names: list[str], shardings: dict[str, Any]) -> dict[str, Any]:
        """The arrays by name. One without a sharding comes back in NumPy."""
        orbax = self._orbax
        how = [
            orbax.ArrayRestoreArgs(sharding=shardings[name])
            if name in shardings
            else orbax.RestoreArgs(restore_type=np.ndarray)
            for name in names
        ]
        args, failure = orbax.args.PyTreeRestore(how, restore_args=how), None
        try:
            # A Checkpointer would wait for ever for a process whose own shard is damaged.
            with closing(self._array_handler()) as handler:
                restored = handler.restore(self.path(step) / "arrays", args=args)
            arrays = dict(zip(names, restored, strict=True))
            if not all(isinstance(x, (np.ndarray, jax.Array)) for x in restored):
                raise TypeError("Orbax's metadata describes something other than arrays.")
        except Exception as error:  # Orbax and TensorStore raise many kinds, Exception included
            failure = error
        if in_any_process(failure is not None):
            cause = " in another process." if failure is None else f": {failure!r}"
            raise self.damaged(step, f"Reading its arrays failed{cause}") from failure
        return arrays

    def begin_save(
        self, step: int, record: dict[str, Any], arrays: list[Any], files: dict[str, bytes]
    ) -> Callable[[], None]:
        """Does the part of a save that all processes do together, and that reads `arrays`.

        Args:
            step: The checkpoint's step.
            record, arrays: Its two items.
            files: Files to write before it, by their path in the root.

        Returns:
            A function that waits until the checkpoint is whole, and only then removes older ones.
        """
        orbax, before = self._orbax, self.steps()
        # Where the folder cannot be locked, this is how a second run shows.
        if in_any_process(jax.process_index() == 0 and not self._known.issuperset(before)):
            raise ValueError(
                f"Another run of gk.fit is using {self.root}: it has a checkpoint that this run "
                f"did not write, so step {step} was not saved. Give each run its own "
                "checkpoint_dir."
            )
        args = orbax.args.Composite(
            record=orbax.args.JsonSave(record), arrays=orbax.args.PyTreeSave(arrays)
        )
        checkpointer = self._checkpointer()

        @contextmanager
        def writing() -> Iterator[None]:
            try:
                yield
            except Exception as error:
                last = (
                    f"That of step {before[-1]} is still whole." if before else "There is no other."
                )
                raise OSError(
                    f"Could not write {self.path(step)}. {last} The cause: {error}"
                ) from error

        def finish() -> None:
            with writing():
                checkpointer.close()
            self._known.add(step)
            if jax.process_index() == 0:
                for old in [*before, step][:-_KEPT]:
                    self.path(old).rmtree()

        with writing():
            if jax.process_index() == 0:
                self._prepare(files)
            checkpointer.save(self.path(step), args=args, force=step not in before)
        return finish

    def _prepare(self, files: dict[str, bytes]) -> None:
        if self.root.exists():
            for unfinished in self.root.glob("fit_*.orbax-checkpoint-tmp*"):
                unfinished.rmtree()
        for name, data in files.items():
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            (self.root / name).write_bytes(data)

    def damaged(self, step: int, cause: str) -> ValueError:
        earlier = [other for other in self.steps() if other < step]
        then = f"resume from step {earlier[-1]}" if earlier else "start again"
        return ValueError(
            f"The checkpoint {self.path(step)} is damaged or cannot be read, and was left as it "
            f"is. Move it away to {then}. {cause}"
        )

    def _checkpointer(self) -> Any:
        orbax = self._orbax
        registry = orbax.handlers.DefaultCheckpointHandlerRegistry()
        registry.add("record", orbax.args.JsonSave, orbax.JsonCheckpointHandler())
        registry.add("arrays", orbax.args.PyTreeSave, self._array_handler())
        # A single process calls all of this from a thread of its own.
        kind = orbax.AsyncCheckpointer if jax.process_count() > 1 else orbax.Checkpointer
        return kind(orbax.CompositeCheckpointHandler(handler_registry=registry))

    def _array_handler(self) -> Any:
        types = self._orbax.type_handlers
        # By default each replica writes a slice. Replicas can differ, as under `shard_map` with
        # `check_vma=False`, and the checksum is that of the first.
        registry = types.create_type_handler_registry(
            (np.ndarray, types.NumpyHandler()),
            (jax.Array, types.ArrayHandler(use_replica_parallel=False)),
        )
        return self._orbax.PyTreeCheckpointHandler(type_handler_registry=registry)
