#!/usr/bin/env bash
# Written by `shardgym slurm`. Submit it with sbatch.
# Nodes for train (2)
#SBATCH --job-name=released
#SBATCH --time=00:10:00
#SBATCH --chdir=/WORKDIR
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --gres=gpu:2
#SBATCH --output=/WORKDIR/logs/released-%j.log
#SBATCH --open-mode=append
#SBATCH --export=ALL
#SBATCH hetjob
# Nodes for gym (1)
#SBATCH --job-name=released
#SBATCH --time=00:10:00
#SBATCH --chdir=/WORKDIR
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=4
#SBATCH --mem=8G

set -euo pipefail
command=(python -c 'import ray; ray.init(); print("joined", len(ray.nodes()))')
workdir=/WORKDIR
logs=/WORKDIR/logs/released-"${SLURM_JOB_ID:?submit this script with sbatch}"
agent=(/PYTHON -P -m shardgym.slurm.agent)
ray=(--logs="$logs" --join-timeout=120 --ports=1200-2999)
every_step=(--immediate=120)

say() { echo "shardgym: $*" >&2; }

require_env() {
  local name missing=()
  for name; do [[ ${!name:-} =~ [^[:space:]] ]] || missing+=("$name"); done
  ((${#missing[@]} == 0)) || { say "unset or empty in the job: ${missing[*]}. Export before sbatch."; exit 2; }
}

# The least of a list such as 96(x2),64. It is the allocation's: a node's CPUTot counts reserved cores too.
fewest() { tr , '\n' <<<"$1" | sed 's/(.*//' | sort -n | sed -n 1p; }

address_of() { scontrol show node "$1" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p'; }

# add_group NAME NODE...: the head waits for these nodes.
add_group() { printf '%s\n' "${@:2}" | sed "s/^/$1 /" >>"$logs/run/nodes"; }

commas() { local IFS=,; echo "$*"; }

# Every step reads this pipe, and stops when it ends. So our steps end with this script, and nothing else does.
exec 3< <(exec sleep infinity)
lifeline=$!

# step NAME OPTION... COMMAND...: one task a node. With --overlap, no step waits for another's GPUs or memory.
declare -A steps=()
step() {
  srun --job-name="$1" --overlap --ntasks-per-node=1 --chdir="$workdir" --mpi=none --export=ALL \
    --input=all --no-kill --kill-on-bad-exit=0 --wait=0 "${every_step[@]}" "${@:2}" <&3 3<&- &
  steps[$1]=$!
}

running() { kill -0 "${steps[$1]}" 2>/dev/null; }

# Wait for the command. The job cannot go on without a whole group, or after a service has failed.
watch_steps() {
  local name code
  while running head; do
    for name in "${!steps[@]}"; do
      if [[ $name == head ]] || running "$name"; then continue; fi
      code=0
      wait "${steps[$name]}" || code=$?
      unset "steps[$name]"
      say "step $name ended with exit code $code while the job was running."
      if [[ $name == service-* ]]; then
        ((code)) || continue
        say "the end of $logs/$name.log:"
        tail -n 20 "$logs/$name.log" >&2 || true
      fi
      return 1
    done
    sleep 0.2
  done
  wait "${steps[head]}"
}

# Ask the steps to stop, and have Slurm kill any that has not after 25 s.
finish() {
  local code=$? name deadline=$((SECONDS + 25))
  set +e
  trap '' TERM INT
  kill "$lifeline" 2>/dev/null
  for name in "${!steps[@]}"; do
    while running "$name" && ((SECONDS < deadline)); do sleep 0.1; done
    if running "$name"; then kill "${steps[$name]}"; fi
  done
  echo "$code" >"$logs/exit_code"
  exit "$code"
}

trap finish EXIT
trap 'exit 143' TERM INT
cd "$workdir"
# A requeued job keeps its id, and must not meet what its last run left.
rm -rf "$logs/run" "$logs/exit_code"
mkdir -p "$logs/run"
(($(ulimit -Sn) >= 65535)) || ulimit -Sn 65535 2>/dev/null || ulimit -Sn "$(ulimit -Hn)"
unset RAY_ADDRESS
# The token travels in the environment only.
RAY_AUTH_TOKEN=${RAY_AUTH_TOKEN:-$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')}
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token SHARDGYM_LOG_DIR="$logs"

# What Slurm has allocated.
mapfile -t nodes0 < <(scontrol show hostnames "$SLURM_JOB_NODELIST_HET_GROUP_0")
cpus0=$(fewest "$SLURM_JOB_CPUS_PER_NODE_HET_GROUP_0")
add_group train "${nodes0[@]:0:2}"
mapfile -t nodes1 < <(scontrol show hostnames "$SLURM_JOB_NODELIST_HET_GROUP_1")
cpus1=$(fewest "$SLURM_JOB_CPUS_PER_NODE_HET_GROUP_1")
add_group gym "${nodes1[@]:0:1}"
head=${nodes0[0]}
SHARDGYM_HEAD_HOST=$(address_of "$head")
export SHARDGYM_HEAD_HOST
# Ray's head listens on the address by which it reaches this node.
peer=$(address_of "${nodes1[-1]}")

# Service cache. With no --gres and --mem, it would take all of the head node's.
step service-cache --het-group=0 --nodes=1 --ntasks=1 --nodelist="$head" --gres=none --mem=1G \
  --output="${logs//%/%%}/service-cache.log" --open-mode=append \
  "${agent[@]}" service '--shell=echo serving; sleep 999'

# Ray's head, and then the command. The + keeps srun from reading an argument such as ':'.
step head --het-group=0 --nodes=1 --ntasks=1 --nodelist="$head" --cpus-per-task="$cpus0" --gres=gpu:2 \
  --mem=0 \
  "${agent[@]}" head "${ray[@]}" --label=shardgym/group=train --num-cpus="$cpus0" --num-gpus=2 \
  --peer="$peer" "${command[@]/#/+}"

# Ray on the rest of group train.
step group-train --het-group=0 --nodes=1 --ntasks=1 --nodelist="$(commas "${nodes0[@]:1:1}")" \
  --cpus-per-task="$cpus0" --gres=gpu:2 --mem=0 \
  "${agent[@]}" worker "${ray[@]}" --label=shardgym/group=train --num-cpus="$cpus0" --num-gpus=2

# Ray on group gym.
step group-gym --het-group=1 --nodes=1 --ntasks=1 --nodelist="$(commas "${nodes1[@]:0:1}")" \
  --cpus-per-task="$cpus1" --gres=none --mem=0 \
  "${agent[@]}" worker "${ray[@]}" --label=shardgym/group=gym --num-cpus="$cpus1" --num-gpus=0 \
  --memory-mib=8192 --shared-host

watch_steps
