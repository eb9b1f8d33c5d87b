# Table 5 of the UARL paper, at a laptop's budget.
env: Hopper-v4
ladder:
  noise: [5.0e-7, 5.0e-5, 0.005, 0.5]
stand_in:  # simulated when there is no --target
  noise: 0.0025
window: 1  # reset noise shows best in an episode's first state
rest_input: true
episodes: 50
finetune_steps: 5000
