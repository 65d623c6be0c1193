#!/bin/sh
# actor.sh HOST:PORT CPUS: offer CPUs to a Ray head. It ends when the head is gone.
set -eu
address=$(hostname -i | cut -d ' ' -f 1)
exec ray start --block --address "$1" --node-ip-address "$address" --num-cpus "$2" \
  --object-store-memory "$STORE_BYTES" --disable-usage-stats
