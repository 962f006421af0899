say() { echo "shardgym: $*" >&2 || true; }

require_env() {
  local name missing=()
  for name; do [[ ${!name:-} =~ [^[:space:]] ]] || missing+=("$name"); done
  ((${#missing[@]} == 0)) || { say "unset or empty in the job: ${missing[*]}. Export before sbatch."; exit 2; }
}

# The least of a list such as 96(x2),64. It is the allocation's: a node's CPUTot counts reserved cores too.
fewest() { tr , '\n' <<<"$1" | sed 's/(.*//' | sort -n | sed -n 1p; }

# Of one node, or of a list with commas.
address_of() { scontrol show node "$1" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p' | paste -sd,; }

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

show_log() {
  say "the end of $1:"
  tail -n 20 "$1" >&2 || true
}

# Wait for the command. The job cannot go on without a whole group, or after a service has failed.
watch_steps() {
  local name code
  while running head; do
    if [[ -L $logs/run/failed-service ]]; then
      show_log "$(readlink "$logs/run/failed-service")"
      return 1
    fi
    for name in "${!steps[@]}"; do
      if [[ $name == head ]] || running "$name"; then continue; fi
      code=0
      wait "${steps[$name]}" || code=$?
      unset "steps[$name]"
      say "step $name ended with exit code $code while the job was running."
      if [[ $name == service-* ]]; then
        ((code)) || continue
        if [[ -d $logs/$name ]]; then say "its logs are in $logs/$name."; else show_log "$logs/$name.log"; fi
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
