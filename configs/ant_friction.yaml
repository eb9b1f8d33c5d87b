# Table 5 of the UARL paper, at a laptop's budget.
env: Ant-v4
ladder:
  friction: [1, 1.25, 1.5, 1.75]
stand_in:  # simulated when there is no --target
  friction: 1.375
episodes: 50
finetune_steps: 5000
