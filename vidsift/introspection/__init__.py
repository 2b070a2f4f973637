"""Examines the code that this process has loaded, which may have no file or differ from it."""
