# Table 5 of the UARL paper, at a laptop's budget.
env: HalfCheetah-v4
ladder:
  friction: [1, 1.25, 1.5, 1.75]  # 0.4, 0.5, 0.6, 0.7 over the stock value
stand_in:  # simulated when there is no --target
  friction: 1.375
episodes: 50
finetune_steps: 5000
