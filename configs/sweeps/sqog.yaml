# SQOG's weight on Q, and on smoothing. beta = 0 is the plain baseline.
program: algorithms/sqog.py
method: grid
metric: {name: return, goal: maximize}
command: ["${env}", python, "${program}", --config, configs/hopper_medium.yaml, "${args}"]
parameters:
  alpha: {values: [7.5, 25, 150]}
  beta: {values: [0, 0.5, 2.5]}
  seed: {values: [0, 1, 2]}
  threads: {value: 1}
