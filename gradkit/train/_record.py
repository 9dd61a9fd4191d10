"""The JSON record of a checkpoint, and its checks. docs/checkpoints.md has the format."""

import math
from collections.abc import Collection
from typing import Any

from gradkit.train._checksums import array_checksums, record_checksum
from gradkit.train._columns import size_of
from gradkit.train._outline import array_type, path_in

FORMAT = "gradkit.fit"
VERSION = 3

_MOST_DIFFERENCES = 5


class DamageError(Exception):
    """A checkpoint does not hold what was saved. The message is a sentence that says how."""


def new_record(arrays: dict[str, Any], fields: dict[str, Any]) -> dict[str, Any]:
    """The record of a checkpoint that holds `arrays`."""
    record = {"format": FORMAT, "version": VERSION, **fields, "arrays": list(arrays)}
    record["array_checksums"] = array_checksums(arrays)
    return record | {"record_checksum": record_checksum(record)}


def check_record(record: Any, step: int, where: str) -> None:
    """Refuses a record that this release cannot read, or that is not as it was saved."""
    if not isinstance(record, dict) or record.get("format") != FORMAT:
        raise ValueError(
            f"{where} is not a checkpoint of gk.fit, or its record is damaged. Move it away, or "
            "use another checkpoint_dir."
        )
    version = record["version"]
    if version > VERSION:
        raise ValueError(
            f"{where} has format version {version}, which is newer than this gradkit's "
            f"{VERSION}. Upgrade gradkit to resume from it. If no newer gradkit wrote it, it is "
            "damaged: move it away."
        )
    if record["step"] != step:
        raise DamageError(f"Its record is that of step {record['step']}.")
    # Damage to the version must not turn the checks off.
    has_checksums = version != 1 or record.keys() & {"record_checksum", "array_checksums"}
    if has_checksums and record.get("record_checksum") != record_checksum(record):
        raise DamageError("Its record does not match its checksum.")


def upgraded(record: dict[str, Any]) -> dict[str, Any]:
    """A record of any version, with all the fields of the current one."""
    if record["version"] >= 3:
        return record
    names = [name for name, text in record["model"].items() if array_type(text)]
    return record | {
        "types": record["model"],
        "paths": {name: path_in(name) for name in [*names, *(record["aux"] or ())]},
        "constants": {},
        "sparse": {},
        "tied": {},
        "history": {"steps": 0, "file": None},
        "batches": {"first": 0, "states": None},
    }


def check_arrays(record: dict[str, Any], arrays: dict[str, Any]) -> None:
    """Refuses arrays that are not as they were saved. Version 1 has only their shapes to go by."""
    if record["version"] > 1:
        saved, found = record["array_checksums"], array_checksums(arrays)
        if changed := [name for name in saved if saved[name] != found[name]]:
            raise DamageError(f"The checksum does not match for {', '.join(_first(changed))}.")
        return
    shapes = {name: kind[1] for name, text in record["types"].items() if (kind := array_type(text))}
    shapes["losses"] = (record["step"],)
    shapes |= {name: (size_of(runs),) for name, runs in (record["aux"] or {}).items()}
    for name, shape in shapes.items():
        # A key is stored with one more axis.
        if math.prod(shape) and (name not in arrays or arrays[name].shape[: len(shape)] != shape):
            raise DamageError(f"It lacks the array {name} of shape {shape}.")


def check_model(
    record: dict[str, Any], types: dict[str, str], has_aux: bool, fixed: Collection[str], where: str
) -> None:
    """Refuses a checkpoint that another run wrote.

    Args:
        record: The checkpoint's record.
        types: Those of this run's leaves. Each may be as it was at the start of the saved run, or
            as it is in the checkpoint: a step may widen a dtype, and a callback may change more.
        has_aux: Whether this run has aux.
        fixed: The paths of the leaves of the parameters that this run does not train.
        where: Names the checkpoint.
    """
    saved = record["model"]

    def differs(name: str) -> bool:
        if types.get(name) in (saved.get(name), record["types"].get(name)):
            return False
        # Up to version 2, every leaf was an array, and the optimiser kept statistics of it.
        was_trained = record["version"] < 3 and name in saved and name.endswith(tuple(fixed))
        return not was_trained or array_type(types.get(name, "")) is not None

    differences = [
        f"{name}: {saved.get(name, 'nothing')} there, {types.get(name, 'nothing')} here"
        for name in filter(differs, types | saved)
    ]
    if has_aux != (record["aux"] is not None):
        differences.append(f"has_aux: {not has_aux} there, {has_aux} here")
    if differences:
        raise ValueError(
            f"{where} is the checkpoint of another model, and was left as it is. Use another "
            f"checkpoint_dir.{listed(differences)}"
        )


def listed(differences: list[str]) -> str:
    return "".join(f"\n  {line}" for line in _first(differences))


def _first(differences: list[str]) -> list[str]:
    more = len(differences) - _MOST_DIFFERENCES
    return [*differences[:_MOST_DIFFERENCES], *[f"and {more} more"] * (more > 0)]
