# shellcheck shell=bash disable=SC2034,SC2154 # It follows supervise.sh, and shares its variables.
# Start workers, and wait until they listen. Jobs that share a node must not share a port.
port=$((10000 + SLURM_JOB_ID % 500 * 16))
urls=()
MEGALIGN_TOKEN=${MEGALIGN_TOKEN:-$(od -An -N24 -tx1 /dev/urandom | tr -d ' \n')}
export MEGALIGN_TOKEN

# start_worker NAME KEY SERVERS NODES TASKS_PER_NODE WORDS...: the run gets its URLs as KEY.
# SERVERS is `one` for a worker whose first task listens, or `each` for a server a task.
start_worker() {
    local log=$output/slurm/$SLURM_JOB_ID.$1.log host task own=()
    # A server may print its settings, with the token among them.
    (umask 077 && : >>"$log")
    step "${@:4}" >>"$log" 2>&1
    workers[$1]=$!
    for host in "${hosts[@]}"; do
        for ((task = 0; task < $5; task++)); do own+=("http://$host:$((port + task))"); done
    done
    [[ $3 == each ]] || own=("${own[0]}")
    urls+=("${own[@]}") addresses+=("$2=$(IFS=,; echo "${own[*]}")")
    say "started the $1 worker at ${own[*]}; its log is $log"
}

# await_workers SECONDS
await_workers() {
    local url address deadline=$((SECONDS + $1))
    for url in "${urls[@]}"; do
        address=${url#http://}
        until (: <>"/dev/tcp/${address/://}") 2>/dev/null; do
            status=1
            if worker_has_ended || [[ -n $warned_at$cancelled ]]; then end; fi
            if ((SECONDS > deadline)); then
                say "nothing listens at $url after $1 s (slurm.worker_wait)"
                end
            fi
            sleep 1
        done
    done
}
