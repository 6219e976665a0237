"""Users' text, kept as text where a terminal or a Markdown page would act on it."""

import re

# All controls but the tab and the line break, and the characters that reorder a line.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_MARKDOWN = re.compile(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])|(?<=www)\.|:(?=//)")


def in_terminal(text: str) -> str:
    r"""With escapes such as \x1b in place of control characters."""
    return _CONTROLS.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def in_markdown(text: str) -> str:
    """For the middle of a paragraph or a table's cell, and not for a code span. It shows as it is, on one line."""
    line = in_terminal(text).replace("\n", r"\n")
    return _MARKDOWN.sub(r"\\\g<0>", line).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
