# Plain offline RL. The data follows D4RL's recipe but is ours, not D4RL's.
env: Ant-v4
dataset: medium-expert
episodes: 200
steps: 100000
