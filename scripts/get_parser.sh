#!/bin/sh
# Installs spaCy's English parser, which `vidsift questions` needs, into the active environment
# (default: .venv). It is downloaded from spaCy, or from conda-forge if that fails.
set -eu

python="${VIRTUAL_ENV:-$(dirname "$0")/../.venv}/bin/python"

"$python" -c 'from importlib.util import find_spec; raise SystemExit(not find_spec("en_core_web_sm"))' && exit
"$python" -m spacy download en_core_web_sm 2>/dev/null && exit

if ! command -v micromamba >/dev/null; then
    echo "'python -m spacy download en_core_web_sm' failed, and micromamba is not installed" >&2
    exit 1
fi
prefix=$(mktemp -d)
trap 'rm -rf "$prefix"' EXIT
micromamba create --quiet --yes --no-deps --prefix "$prefix/env" \
    --override-channels --channel conda-forge spacy-model-en_core_web_sm
site_packages=$("$python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
find "$prefix/env" -name 'en_core_web_sm*' -prune -exec cp -R {} "$site_packages" \;
"$python" -c 'import spacy; spacy.load("en_core_web_sm")'
