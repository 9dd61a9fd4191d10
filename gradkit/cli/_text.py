"""Read a text file, however it was saved."""

import codecs
from pathlib import Path

# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "UTF-32-LE"),
    (codecs.BOM_UTF32_BE, "UTF-32-BE"),
    (codecs.BOM_UTF16_LE, "UTF-16-LE"),
    (codecs.BOM_UTF16_BE, "UTF-16-BE"),
)


class InputError(Exception):
    """A fault in what the user gave, to be reported in one line."""


def read_text(path: Path) -> str:
    """The file's text, with no byte order mark, and with "\\n" ending each line."""
    try:
        raw = path.read_bytes()
    except FileNotFoundError:
        raise InputError(f"{path} does not exist.") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.") from None
    encoding = _encoding(raw)
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        raise InputError(
            f"cannot decode {path} as {encoding}: {error.reason} at byte {error.start}. "
            "Save it as UTF-8."
        ) from None
    if "\0" in text:
        raise InputError(f"cannot decode {path} as text: it holds NUL bytes, as binary files do.")
    # Files that were joined end to end have marks in the middle too.
    text = text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n")
    if not text.strip():
        raise InputError(f"{path} is empty{' but for white space' if text else ''}.")
    return text


def _encoding(raw: bytes) -> str:
    for mark, encoding in _MARKS:
        if raw.startswith(mark):
            return encoding
    # UTF-8 text has no zero bytes. In UTF-16, spaces and newlines put them on one side.
    even, odd = raw[::2].count(0), raw[1::2].count(0)
    if even + odd <= len(raw) // 500:
        return "UTF-8"
    return "UTF-16-BE" if even > odd else "UTF-16-LE"
