# uarl_cql, with inputs be37ef4b6ca19dd4
env: Hopper-v4
ladder:
  mass:
  - [1.0, 1.0]
  - [1.2, 1.2]
  - [1.4, 1.4]
target: null
stand_in:
  mass: [1.1, 1.1]
dataset: null
policy: random
steps: 12
finetune_steps: 12
episodes: 4
eval_episodes: 3
extra_stages: 1
retry_trust: 0.1
max_stages: null
steer: true
gate: full
competence: 0.85
reference_return: null
window: null
rest_input: false
seed: 0
out: null
device: auto
threads: 1
precision: float32
compile: null
eval_every: 2500
log_every: 4
wandb: false
project: uarl
cql_weight: 10.0
cql_actions: 10
bc_weight: 30.0
batch_size: 16
discount: 0.99
tau: 0.005
actor_lr: 0.001
critic_lr: 0.0003
actor_every: 1
anneal: true
width: 8
actor_depth: 3
critic_depth: 2
critics: 2
diversity: repel
diversity_weight: null
margin: 4.0
delta: 0.01
repulsive_batch_size: 8
balanced_replay: true
