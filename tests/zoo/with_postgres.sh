#!/bin/sh
# Usage: with_postgres.sh VENV COMMAND...
# Runs COMMAND with SB3_EXTRA_TEST_POSTGRES naming a private server on loopback, which lives for just that long.
set -eu
venv=$(cd "$1" && pwd)
shift

find_server() {
    for initdb in "$venv/postgres/bin/initdb" "$(command -v initdb || true)" /usr/lib/postgresql/*/bin/initdb; do
        [ -x "$initdb" ] && bin=$(dirname "$initdb") && return 0
    done
    return 1
}

install_server() {
    if [ "$(id -u)" = 0 ] && command -v apt-get >/dev/null; then
        apt-get update -q && DEBIAN_FRONTEND=noninteractive apt-get install -qy --no-install-recommends postgresql
    elif conda=$(command -v micromamba || command -v mamba || command -v conda); then
        "$conda" create -qy -p "$venv/postgres" --override-channels -c conda-forge postgresql
    elif command -v apt-get >/dev/null && command -v sudo >/dev/null; then
        sudo apt-get update -q && sudo apt-get install -qy --no-install-recommends postgresql
    else
        echo "Install PostgreSQL, or micromamba so that this script can." >&2
        return 1
    fi
}

find_server || { install_server && find_server; }

folder=$(mktemp -d)
password=$("$venv/bin/python" -c "import secrets; print(secrets.token_hex(12))")
port=$("$venv/bin/python" -c "import socket; s = socket.socket(); s.bind(('127.0.0.1', 0)); print(s.getsockname()[1])")
echo "$password" >"$folder/password"

# PostgreSQL refuses to run as root.
owner=
if [ "$(id -u)" = 0 ]; then
    chown -R nobody "$folder"
    owner="runuser -u nobody --"
fi
server() { (cd "$folder" && $owner "$@"); }

stop() {
    [ ! -f "$folder/data/postmaster.pid" ] || server "$bin/pg_ctl" stop -s -m immediate -D data
    rm -rf "$folder"
}
trap stop EXIT
trap 'exit 130' INT TERM

server "$bin/initdb" -D data -U tuner --pwfile password -A scram-sha-256 -E UTF8 --no-locale --no-sync >/dev/null
server "$bin/pg_ctl" start -s -w -D data -l log -o "-h 127.0.0.1 -p $port -k '' -F" || { cat "$folder/log" >&2; exit 1; }
SB3_EXTRA_TEST_POSTGRES="postgresql://tuner:$password@127.0.0.1:$port/postgres" "$@"
