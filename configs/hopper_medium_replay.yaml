# Plain offline RL. The data follows D4RL's recipe but is ours, not D4RL's.
env: Hopper-v4
dataset: medium-replay
steps: 1e6
by_script:  # the published settings that differ from the defaults
  edac: {steps: 3e6, critics: 50}
  iql: {deterministic: true, normalize_reward: true, tau: 0.001}
  doge: {alpha: 17.5}
  mcq: {td_weight: 0.9}
  rorl: {steps: 3e6}
