# The paper's sensitivity grid (Appendix B.3). Its lambda is the diversity term's share of the loss.
program: algorithms/uarl_awac.py
method: grid
metric: {name: auroc, goal: maximize}
command: ["${env}", python, "${program}", --config, configs/ant_mass.yaml, "${args}"]
parameters:
  online: {value: false}
  diversity: {value: paper}
  diversity_weight: {values: [0.01, 0.05, 0.1, 0.15, 0.2]}
  delta: {values: [0.001, 0.01, 0.1]}
  seed: {values: [0, 1, 2]}
  threads: {value: 1}
