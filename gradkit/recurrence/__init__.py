"""A faster `lax.scan`, with truncation, checkpoints and masks, and helpers around it."""

from gradkit.recurrence._explain import explain
from gradkit.recurrence._found import ScanInfo
from gradkit.recurrence._layers import bidirectional, repeat, stack, stateless
from gradkit.recurrence._options import Last, Sliding, Snapshots
from gradkit.recurrence._replace import replace_scans
from gradkit.recurrence._scan import scan
from gradkit.recurrence._sequences import length_mask, token_windows
from gradkit.recurrence._tbptt import tbptt
from gradkit.recurrence._while_loop import reverse_mode, while_loop

__all__ = [
    "Last",
    "ScanInfo",
    "Sliding",
    "Snapshots",
    "bidirectional",
    "explain",
    "length_mask",
    "repeat",
    "replace_scans",
    "reverse_mode",
    "scan",
    "stack",
    "stateless",
    "tbptt",
    "token_windows",
    "while_loop",
]
