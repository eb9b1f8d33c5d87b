# uarl_td3bc, with inputs be37ef4b6ca19dd4
env: Hopper-v4
ladder:
  mass:
  - [1.0, 1.0]
  - [1.2, 1.2]
target: null
stand_in: {}
dataset: null
policy: random
steps: 6
finetune_steps: 4
episodes: 2
eval_episodes: 2
extra_stages: 2
steer: true
gate: full
competence: 0.85
reference_return: null
window: null
seed: 0
out: null
device: auto
threads: 1
precision: float32
compile: null
eval_every: 2500
log_every: 500
wandb: false
project: uarl
alpha: null
target_noise: 0.2
noise_clip: 0.5
batch_size: 256
discount: 0.99
tau: 0.005
actor_lr: 0.001
critic_lr: 0.0003
actor_every: 2
anneal: true
width: 8
actor_depth: 2
critic_depth: 2
critics: 2
diversity: repel
diversity_weight: 0.1
margin: 2.0
delta: 0.01
repulsive_batch_size: 128
balanced_replay: true
