job_name: released
time: "00:10:00"
workdir: /WORKDIR
python: /PYTHON
join_timeout: 120
groups:
  - {name: train, nodes: 2, gpus_per_node: 2}
  - {name: gym, nodes: 1, cpus_per_node: 4, memory: 8G}
services:
  - {name: cache, command: "echo serving; sleep 999", memory: 1G}
