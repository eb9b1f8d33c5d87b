# Plain offline RL. The data follows D4RL's recipe but is ours, not D4RL's.
env: Hopper-v4
dataset: random
episodes: 1000
steps: 100000
