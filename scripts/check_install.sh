#!/usr/bin/env bash
# Installs the last commit as a user would, and runs the demo and the app outside the checkout.
# Usage: check_install.sh [wheel|git] [PYTHON]
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
python=${2:-$(cd "$root" && "python$(cat .python-version)" -c 'import sys; print(sys.executable)')}
temporary_directory=$(mktemp -d)
trap 'rm -rf "$temporary_directory"' EXIT
cd "$temporary_directory"

"$python" -m venv venv
if [ "${1:-wheel}" = wheel ]; then
  venv/bin/pip wheel --quiet --no-deps "git+file://$root"
  venv/bin/pip install --quiet vidsift-*.whl
else
  venv/bin/pip install --quiet "vidsift[all] @ git+file://$root"
fi
XDG_CACHE_HOME=$temporary_directory/cache HF_HUB_OFFLINE=1 venv/bin/vidsift demo --out demo
test -s demo/report.html

# Serve one of the demo's runs, to check that the app's scripts and stylesheets were packaged.
if [ "${1:-wheel}" = wheel ]; then venv/bin/pip install --quiet "$(echo vidsift-*.whl)[serve]"; fi
run=$(dirname "$(find demo/sweep -name audit.jsonl -ipath '*recorrect*' -print -quit)")
mkfifo url_pipe
venv/bin/vidsift serve --run "$run" --port 0 > url_pipe &
server_pid=$!
trap 'kill "$server_pid" || true; rm -rf "$temporary_directory"' EXIT
read -r -t 60 url < url_pipe
venv/bin/python - "$url" "$root/vidsift/serve/static" <<'PYTHON'
import json, os, sys, urllib.request

origin, token = sys.argv[1].split("/?")
opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

def send_request(path, query="", body=None):
    data = None if body is None else json.dumps(body).encode()
    return opener.open(f"{origin}{path}?{token}&{query}", data, timeout=60).read()

assert b"main.js" in send_request("/")
for name in ["report.css", *os.listdir(sys.argv[2])]:
    assert send_request(f"/static/{name}"), name
[run] = json.loads(send_request("/api/overview"))["runs"]
label = json.loads(send_request("/api/review", f"run={run}"))["nearby"][0]
assert b"avc1" in send_request("/media/piece", f"run={run}&video={label['video']}&number=0")
send_request("/api/verdict", body={"run": run, "action": "irrelevant", "qid": label["qid"], "version": label["version"]})
PYTHON
grep -q irrelevant "$run/verdicts.csv"
