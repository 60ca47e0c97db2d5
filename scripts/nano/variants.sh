#!/usr/bin/env bash
# Stage 1 with one thing changed: a recogniser, a TTS, and the Moshi paper's ablations. It resumes.
# Usage: scripts/nano/variants.sh CORPUS RUNS
set -euo pipefail
corpus=$1 runs=$2

train() { # NAME STEPS [KEY=VALUE]...
  local changes=(text_mask_share=0 text_jitter_seconds=0 swap_share=0 eagerness=1 acoustic_delay=1 "${@:3}")
  duologue train "$(dirname "$0")/${recipe:-1}.toml" --data "$corpus/train/first/without-an4" \
    --validation "$corpus/validation" --output "$runs/$1" --steps "$2" "${changes[@]/#/--set=}"
}

train base 200
train no-monologue 200 inner_monologue=false
train delay-0 200 acoustic_delay=0
train delay-2 200 acoustic_delay=2
train independent-heads 200 independent_heads=true
train shared-weights 200 model.per_step_weights=false
train tts 800 text_delay_seconds=-0.8
recipe=common train stt 1000 text_delay_seconds=0.8 swap_share=1 temperature=0 # it has no depth

duologue eval continuations "$corpus/scenes/prompts" \
  "$runs"/{base,no-monologue,delay-0,delay-2,independent-heads,shared-weights} \
  --mono --seconds 15 --temperature 0.8
duologue eval speech "$corpus/scenes/replies.txt" --model "$runs/tts"
for kind in small-talk digits; do
  duologue eval recognition "$corpus/scenes/test/$kind.jsonl" --model "$runs/stt"
done
