# shellcheck shell=bash
# Runs jobs side by side, each line of output marked with its job. On exit it ends them and removes $scratch.

scratch=$(mktemp -d "${TMPDIR:-/tmp}/amqplug-run-XXXXXX")
declare -A job_names=()

# A script may replace this, to clean up once its jobs have ended.
after_jobs() { :; }

# start_job NAME COMMAND...
start_job() {
  local name=$1
  shift
  # A process group of its own, so that its children can be ended with it.
  set -m
  (
    started=$SECONDS
    # sed and tee outlive an interrupt, so that the job can still report and clean up.
    "$@" 2>&1 | (trap '' INT && sed -u "s|^|[$name] |" | tee "$scratch/$name.log")
    echo "[$name] done in $((SECONDS - started)) s"
  ) </dev/null &
  set +m
  job_names[$!]=$name
}

# Waits for every job, and exits if any failed.
finish_jobs() {
  local job name failed=()
  for job in "${!job_names[@]}"; do
    wait "$job" || failed+=("${job_names[$job]}")
    unset "job_names[$job]"
  done
  if ((${#failed[@]})); then
    # Their last lines again, which the other jobs' output has pushed out of sight.
    for name in "${failed[@]}"; do tail -n 8 "$scratch/$name.log" >&2; done
    printf 'FAILED: %s\n' "${failed[@]}" >&2
    exit 1
  fi
}

end_jobs() {
  local job
  for job in "${!job_names[@]}"; do
    # pytest runs its fixtures' clean-up on SIGINT, but not on SIGTERM.
    kill -INT -- "-$job" 2>/dev/null || true
  done
  for job in "${!job_names[@]}"; do
    for _ in {1..100}; do
      kill -0 -- "-$job" 2>/dev/null || break
      sleep 0.2
    done
    kill -KILL -- "-$job" 2>/dev/null || true
  done
  after_jobs
  rm -rf "$scratch"
}
trap end_jobs EXIT
trap 'exit 130' INT TERM
