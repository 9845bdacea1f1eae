#!/usr/bin/env bash
# Checks and times a real GPU: hardware/run.sh FOLDER. The folder has zerocast, gpu-checks and gpu-speed, and perhaps
# the libraries that they need. Further arguments go to gpu-speed.
set -uo pipefail
folder=$(realpath "$1") text=$(realpath "${BASH_SOURCE[0]}")
export LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}$folder:/usr/local/cuda/lib64
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch" || exit 1
passed=0 failed=0

check() {
    local name=$1
    shift
    if "$@" >"$scratch/output" 2>&1; then
        echo "ok      $name"
        ((++passed))
    else
        echo "FAILED  $name"
        tail -n 20 "$scratch/output"
        ((++failed))
    fi
}

# on RANKS PROGRAM [ARG]...; all ranks share GPU 0. NCCL allows that only if each seems to be a node of its own.
on() {
    NCCL_SOCKET_IFNAME=lo NCCL_NET=Socket NCCL_RAS_ENABLE=0 timeout 100 "$folder/zerocast" run --ranks "$1" -- \
        sh -c 'NCCL_HOSTID=rank$RANK exec "$@"' sh "$folder/$2" "${@:3}"
}

# losses RANKS DEVICE [FLAG]...
losses() {
    on "$1" zerocast train --device "$2" --data "$text" --steps "${STEPS:-10}" --log-json "$scratch/log" \
        --set train_micro_batch_size_per_gpu=1 --set zero_optimization.stage3_param_persistence_threshold=0 "${@:3}" >&2 &&
        grep -o '"loss":[0-9.]*' "$scratch/log" | cut -d: -f2
}

# same_losses TOLERANCE RANKS [FLAG]...
same_losses() {
    losses "$2" cpu "${@:3}" >"$scratch/cpu" && losses "$2" cuda:0 "${@:3}" >"$scratch/gpu" &&
        paste "$scratch/cpu" "$scratch/gpu" | awk -v limit="$1" \
            '{ print; if (NF != 2 || ($2 / $1 - 1) ^ 2 > limit ^ 2) bad = 1 } END { exit bad || !NR }'
}

same_digest() {
    local expected
    expected=$(on 1 gpu-checks cpu digest) && [[ $(on "$1" gpu-checks cuda:0 digest) == "$expected" ]]
}

if ! on 1 gpu-checks cuda:0 collectives >"$scratch/output" 2>&1 && grep -o 'cuda cannot be used.*' "$scratch/output"; then
    exit 1
fi
check "every kernel against its plain twin" on 1 gpu-checks cuda:0 kernels
for stage in 0 1 2 3; do
    check "the CPU's losses at stage $stage" same_losses 1e-4 1 --set zero_optimization.stage=$stage
done
check "the CPU's losses in bf16" same_losses 1e-2 1 --config bf16
check "the CPU's losses in fp16" same_losses 1e-2 1 --config fp16 --set fp16.initial_scale_power=8
check "the toy on 1 rank" on 1 gpu-checks cuda:0 training 0 2
check "offload and checkpoints on 1 rank" on 1 gpu-checks cuda:0 offload 0 1
check "collectives on 3 ranks" on 3 gpu-checks cuda:0 collectives
check "the toy on 2 ranks" on 2 gpu-checks cuda:0 training 0 1
check "the CPU's bits on 2 ranks" same_digest 2
check "the CPU's losses on 2 ranks" same_losses 1e-4 2 --config zero3
check "pipelines on 2 ranks" on 2 gpu-checks cuda:0 pipelines 0 1
check "the CPU's losses in a pipeline" same_losses 1e-4 2 --config pipeline --set pipeline.schedule=zero-bubble
check "speed" on 1 gpu-speed "${@:2}"
cat "$scratch/output"
echo "$passed passed, $failed failed, 0 skipped"
((failed == 0))
