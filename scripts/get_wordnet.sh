#!/bin/sh
# Installs WordNet 3.0, which WUPS needs, for NLTK in the active environment (default: .venv).
# It is downloaded from NLTK. If that fails, or with --debian, it comes from Debian's packages.
set -eu

python="${VIRTUAL_ENV:-$(dirname "$0")/../.venv}/bin/python"
data_directory=$("$python" -c 'import sys; print(sys.prefix)')/nltk_data

is_wordnet_installed() {
    "$python" -c 'from nltk.corpus import wordnet; wordnet.ensure_loaded()' 2>/dev/null
}

is_wordnet_installed && exit
if [ "${1:-}" != --debian ]; then
    "$python" -c 'import nltk, sys; nltk.download("wordnet", sys.argv[1], quiet=True)' "$data_directory" ||
        true
    is_wordnet_installed && exit
fi

temporary_directory=$(mktemp -d)
trap 'rm -rf "$temporary_directory"' EXIT
# Temporary package lists let apt run without root, and on a machine that has never updated them.
mkdir -p "$temporary_directory/lists/partial" "$temporary_directory/cache"
run_apt() {
    apt-get -qq -o Dir::State::Lists="$temporary_directory/lists" \
        -o Dir::Cache="$temporary_directory/cache" \
        -o APT::Sandbox::User="$(id -un)" "$@"
}
(cd "$temporary_directory" && run_apt update && run_apt download wordnet-base wordnet-sense-index)
for package in "$temporary_directory"/*.deb; do
    dpkg-deb --extract "$package" "$temporary_directory/root"
done

# Debian omits the file lexnames, so it is rebuilt from the table in its manual page.
gzip -dc "$temporary_directory/root/usr/share/man/man5/lexnames.5WN.gz" | awk '
    BEGIN { category["noun"] = 1; category["verb"] = 2; category["adj"] = 3; category["adv"] = 4 }
    /^[0-9][0-9]\t/ { split($2, name, "."); print $1 "\t" $2 "\t" category[name[1]] }
' >"$temporary_directory/root/usr/share/wordnet/lexnames"

mkdir -p "$data_directory/corpora/wordnet"
cp "$temporary_directory"/root/usr/share/wordnet/* "$data_directory/corpora/wordnet"
is_wordnet_installed
