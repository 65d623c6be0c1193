#!/bin/sh
# secrets.sh FILE...: give each file a random secret, unless it has one.
set -eu
umask 027
for file in "$@"; do
  [ -s "$file" ] || python -c 'import secrets; print(secrets.token_hex(32), end="")' >"$file"
done
