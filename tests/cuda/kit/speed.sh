# shellcheck shell=bash disable=SC2154
# The speed table: one MPI program on Open MPI 5, over Halyard's provider and over its peers, and on
# this node's Open MPI 4.1, over Halyard's pml.
# ROUNDS says how often each is run, in turns, and SIZES what they send.
read -ra sizes <<<"${SIZES:-8 4096 1048576 67108864}"

# time_stack CASE STACK "SETTING..." LAUNCHER...
time_stack() {
    local name=$1 stack=$2 settings=$3
    shift 3
    local within=with_open_mpi
    [[ $stack != pml ]] || { has_pml || return 0; within=; }
    # shellcheck disable=SC2086
    $within check "$name, $stack" "${LIMIT:-30}" env TMPDIR=/dev/shm $settings "$@" --oversubscribe -n 2 ./pingpong "${sizes[@]}" >"$scratch/last"
    awk -v prefix="$name	$stack	$round" '/^[0-9]+ [0-9.]+$/ { print prefix "\t" $1 "\t" $2 >>times; next } !/: ok in/' \
        times="$scratch/times" "$scratch/last"
}

speed_section() {
    local halyard=(halyard exec --via ofi -- mpirun)
    local pml=(halyard exec --via pml -- /usr/bin/mpirun)
    local ucx=(mpirun --mca pml ucx --mca pml_ucx_tls any --mca pml_ucx_devices any --mca btl "self,sm,smcuda")
    local smcuda=(mpirun --mca pml ob1 --mca btl "self,sm,smcuda")
    local with_ipc=UCX_TLS=self,sm,cuda_copy,cuda_ipc without_ipc="UCX_TLS=self,sm,cuda_copy UCX_RNDV_THRESH=16k"
    for round in $(seq "${ROUNDS:-3}"); do
        time_stack "$mode" provider "" "${halyard[@]}"
        time_stack "$mode" pml "" "${pml[@]}"
        time_stack "$mode" UCX $with_ipc "${ucx[@]}"
        time_stack "$mode" smcuda "" "${smcuda[@]}"
        if [[ $mode == MPS ]]; then
            time_stack "MPS, IPC off" provider HALYARD_CUDA_IPC=no "${halyard[@]}"
            time_stack "MPS, IPC off" pml HALYARD_CUDA_IPC=no "${pml[@]}"
            time_stack "MPS, IPC off" UCX "$without_ipc" "${ucx[@]}"
            time_stack "MPS, IPC off" smcuda OMPI_MCA_btl_smcuda_use_cuda_ipc=0 "${smcuda[@]}"
        else
            time_stack "$mode" "UCX without IPC" "$without_ipc" "${ucx[@]}"
        fi
    done
}

# For each case and size, medians over the rounds: of the best peer's time, of Halyard's two, and of
# how many times faster those are.
speed_table() {
    printf '%-13s %9s %9s %-16s %9s %6s %9s %6s\n' case bytes "peer us" "" "provider" ratio pml ratio
    awk -F '\t' '
        function median(list,    n, sorted, i, j, held) {
            n = split(list, sorted, " ")
            for (i = 2; i <= n; i++)
                for (j = i; j > 1 && sorted[j - 1] + 0 > sorted[j] + 0; j--) {
                    held = sorted[j]; sorted[j] = sorted[j - 1]; sorted[j - 1] = held
                }
            return (sorted[int((n + 1) / 2)] + sorted[int(n / 2) + 1]) / 2
        }
        function column(row, stack, as_ratio,    round, list) {
            for (round in rounds)
                if ((row, stack, round) in time && (row, "peer", round) in time)
                    list = list " " (as_ratio ? time[row, "peer", round] / time[row, stack, round] : time[row, stack, round])
            return median(list)
        }
        { row = sprintf("%-13s %9d", $1, $4); rounds[$3] }
        !(row in seen) { seen[row]; rows[++count] = row }
        $2 == "provider" || $2 == "pml" { time[row, $2, $3] = $5; next }
        !((row, "peer", $3) in time) || $5 + 0 < time[row, "peer", $3] { time[row, "peer", $3] = $5 + 0; best[row] = $2 }
        END {
            for (at = 1; at <= count; at++) {
                row = rows[at]
                printf "%s %9.1f %-16s %9.1f %6.2f %9.1f %6.2f\n", row, column(row, "peer"), best[row],
                    column(row, "provider"), column(row, "provider", 1), column(row, "pml"), column(row, "pml", 1)
            }
        }' "$scratch/times"
}
