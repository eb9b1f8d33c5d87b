# Plain offline RL. The data is ours, and like D4RL's medium Hopper it mostly falls.
env: Hopper-v4
dataset: medium-falling
episodes: 300
steps: 1e6
by_script:  # the published settings that differ from the defaults
  uarl_cql: {normalize_reward: true}
  edac: {steps: 3e6, critics: 50}
  iql: {deterministic: true, normalize_reward: true, tau: 0.001}
  doge: {alpha: 17.5}
  mcq: {one_sided: true}
  rorl: {steps: 3e6}
