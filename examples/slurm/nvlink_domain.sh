#!/usr/bin/env bash
# A group's resources_command. Prints the two resources by which NeMo RL keeps a model's ranks close together:
#
#   - {name: train, nodes: 32, gpus_per_node: 4, resources_command: bash nvlink_domain.sh}
set -euo pipefail

number_in() { local digits=${1//[^0-9]/}; echo $((10#0$digits)); }

# The GPUs of one NVLink fabric share this. Without a fabric, it is absent or N/A.
domain=$(nvidia-smi -q | awk '$1 == "ClusterUUID" && $3 != "N/A" && !found++ { print $3 }')

# Nodes are ordered by Slurm's block, and then by the number in their name. Ray would drop a rank of 0.
rank=$(($(number_in "$SLURMD_NODENAME") + 1))
if [[ ${SLURM_TOPOLOGY_ADDR_PATTERN:-} == block.node ]]; then
  rank=$(($(number_in "${SLURM_TOPOLOGY_ADDR%%.*}") * 10 ** 10 + rank))
fi

echo "{${domain:+\"nvlink_domain_$domain\": 1, }\"topo_rank\": $rank}"
