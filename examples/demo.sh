#!/usr/bin/env bash
# From a model's name to a measured drafter:  examples/demo.sh RUN_FOLDER [flags for eval]
#
# On a GPU the target writes its own questions and answers. On a CPU that would take hours, so the few hundred
# bundled conversations are used. QUESTIONS=N chooses how many to write, on either; 0 means the bundled ones.
set -euo pipefail

run=${1:?give the folder for the run}
python=${PYTHON:-python3}
target=${TARGET:-HuggingFaceTB/SmolLM2-135M-Instruct}
questions=${QUESTIONS:-$("$python" -c 'import torch; print(24000 * torch.cuda.is_available())')}

dflash_train() { "$python" -m dflash_train "$@"; }

if [ "$questions" -gt 0 ]; then
    # A drafter is good at the kind of text that it was trained on. Left alone, SmolLM2 asks for advice and
    # hardly ever sets a sum, so most questions are begun as word problems. An empty start leaves it free.
    starts=("" "" "" "A store sells" "A farmer has" "Tom buys" "Maria has" "There are 2" "Every day, Sam"
        "A class of" "Anna earns $" "It takes Ben")
    dflash_train regenerate --target "$target" --invent "$questions" "${starts[@]/#/--invent-start=}" \
        --invent-temperature 0.9 --max-new-tokens 224 --output "$run/data.jsonl"
    dflash_train train --preset smollm2-gpu --target "$target" --data "$run/data.jsonl" --output "$run"
else
    dflash_train train --preset smollm2 --target "$target" --output "$run"
fi
dflash_train eval --run "$run" "${@:2}"
