"""Writes small annotation and prediction files for the tests of the readers."""

import json


def write_input_file(path, content):
    """Writes `content` to `path`, and returns `path`.

    Args:
        path: The file to write.
        content: Text, or a list of values to write as JSON Lines.
    """
    text = content if isinstance(content, str) else "\n".join(map(json.dumps, content))
    path.write_text(text, "utf-8")
    return path
