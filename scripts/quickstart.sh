#!/usr/bin/env bash
# Sets up if needed, trains the tiny preset on the embedded corpus, tests it, and shows a sample of its text.
# Arguments go to `txl train`, but for --train_url. Each call makes a new run.
set -euo pipefail
source "$(dirname -- "${BASH_SOURCE[0]}")/python.sh"

bash "$ROOT/scripts/setup.sh"
cd "$ROOT"

run=runs/quickstart
for ((count = 2; ; count++)); do
    [ -e "$run" ] || break
    run=runs/quickstart-$count
done

"$VENV/bin/python" -m txl train --config tiny "$@" --train_url "$run"

printf '\nThe model has read Python source. Here it continues "def ":\n\n'
"$VENV/bin/python" -m txl generate --ckpt_path "$run" --prompt "def " --length 300 --temperature 0.7 --seed 1

cat <<NEXT

What to try next, in $ROOT:

  source .venv/bin/activate
  txl eval --ckpt_path $run --mem_len 0,16,64,256
  txl generate --ckpt_path $run --prompt "class " --length 500
  txl train --config text --datadir YOUR_FILE.txt
  txl train --config enwik8 --dry_run
NEXT
