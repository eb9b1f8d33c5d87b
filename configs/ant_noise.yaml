# Table 5 of the UARL paper, at a laptop's budget.
env: Ant-v4
ladder:
  noise: [1.0e-5, 0.001, 0.1]
stand_in:  # simulated when there is no --target
  noise: 0.05
window: 1  # reset noise shows best in an episode's first state
rest_input: true
episodes: 50
finetune_steps: 5000
