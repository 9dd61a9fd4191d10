"""One layout for reports, as plain text and in a notebook."""

import html
import textwrap
from collections.abc import Sequence

Rows = Sequence[tuple[str, str]]

_WIDTH = 100


class Readable:
    """Shows a headline and labelled rows. A row's text may have several lines."""

    def _layout(self) -> tuple[str, Rows]:
        raise NotImplementedError

    def __repr__(self) -> str:
        headline, rows = self._layout()
        lines = textwrap.wrap(headline, _WIDTH)
        indent = max((len(label) for label, _ in rows), default=0) + 4
        for label, text in rows:
            # A path stays on one line, so that it can be clicked and copied.
            parts = [
                part
                for line in text.splitlines()
                for part in textwrap.wrap(
                    line, _WIDTH - indent, break_long_words=False, break_on_hyphens=False
                )
            ]
            for i, part in enumerate(parts):
                lines.append(("" if i else f"  {label}").ljust(indent) + part)
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        headline, rows = self._layout()
        left = "text-align:left;vertical-align:top"
        cells = "".join(
            f'<tr><th style="{left}">{html.escape(label)}</th>'
            f'<td style="{left};white-space:pre-wrap;font-family:monospace">'
            f"{html.escape(text)}</td></tr>"
            for label, text in rows
        )
        return f"<p><b>{html.escape(headline)}</b></p><table>{cells}</table>"
