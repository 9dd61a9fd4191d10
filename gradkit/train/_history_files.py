"""The files in which checkpoints share the losses and aux of earlier steps.

Each file holds the steps since the one before it, and names that one. A checkpoint names only the
last, so saving writes nothing twice. A file's name holds a hash of its contents.
"""

import hashlib
import io
import json
from typing import Any

import jax.numpy as jnp
import numpy as np

from gradkit.train._columns import Piece
from gradkit.train._record import DamageError

FOLDER = "fit_history"


def packed(pieces: dict[str, Piece], previous: str | None, step: int) -> tuple[str, bytes]:
    """The name and contents of the file whose last step is the one before `step`."""
    columns = {name: [str(piece.numbers.dtype), piece.runs] for name, piece in pieces.items()}
    header = json.dumps({"previous": previous, "columns": columns}).encode()
    # NumPy's format has no name for bfloat16, so every array is stored as bytes.
    arrays = [np.frombuffer(header, np.uint8), *(p.numbers.view(np.uint8) for p in pieces.values())]
    file = io.BytesIO()
    np.savez(file, *arrays)
    return f"{step}_{_digest(file.getvalue())}.npz", file.getvalue()


def read_all(root: Any, name: str | None) -> list[dict[str, Piece]]:
    """The pieces in the file of this name and in all before it, oldest first."""
    found = []
    while name is not None:
        try:
            data = (root / FOLDER / name).read_bytes()
        except OSError as error:
            raise DamageError(f"{FOLDER}/{name} cannot be read: {error}.") from error
        if not name.endswith(f"_{_digest(data)}.npz"):
            raise DamageError(f"{FOLDER}/{name} does not match its checksum.")
        text, *arrays = np.load(io.BytesIO(data), allow_pickle=False).values()
        header = json.loads(text.tobytes())
        columns = zip(header["columns"].items(), arrays, strict=True)
        found.append(
            {key: Piece(x.view(jnp.dtype(dtype)), runs) for (key, (dtype, runs)), x in columns}
        )
        name = header["previous"]
    return found[::-1]


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]
