#!/bin/sh
# head.sh ALGORITHM FLAG...: start a Ray head, and start or continue a run on it. It takes no actors.
set -eu
address=$(hostname -i | cut -d ' ' -f 1)
ray start --head --node-ip-address "$address" --num-cpus 0 --labels role=head \
  --object-store-memory "$STORE_BYTES" --include-dashboard false --disable-usage-stats
exec callboard train "$@" --resume --address "$address:6379" --learner-on role=head --buffers-on role=head \
  --metrics-host "$address" --metrics-port 9400
