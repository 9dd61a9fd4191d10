"""Progress bars."""

import warnings
from typing import Any


def progress_bar(**options: Any) -> Any:
    """A bar of tqdm's with these options, which is a widget in a notebook."""
    with warnings.catch_warnings():
        # Without ipywidgets tqdm warns, and then draws a bar of text, which does as well.
        warnings.filterwarnings("ignore", "IProgress not found")
        from tqdm.auto import tqdm
    return tqdm(**options)
