"""Runs the command line as `python -m vidsift`."""

from vidsift.cli import main

raise SystemExit(main())
