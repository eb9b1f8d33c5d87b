# The default diversity term's two settings, with and without balanced replay.
program: algorithms/uarl_awac.py
method: grid
metric: {name: auroc, goal: maximize}
command: ["${env}", python, "${program}", --config, configs/ant_mass.yaml, "${args}"]
parameters:
  diversity_weight: {values: [0.1, 0.25, 0.5]}
  margin: {values: [2, 4, 8]}
  balanced_replay: {values: [true, false]}
  seed: {values: [0, 1, 2]}
  threads: {value: 1}
