# Table 5 of the UARL paper, at a laptop's budget.
env: HalfCheetah-v4
ladder:
  mass: [1, 1.05, 1.1, 1.15]
stand_in:  # simulated when there is no --target
  mass: 1.075
episodes: 50
finetune_steps: 5000
