# The worked example of docs/hardware.md. Give --target and --policy.
env: configs/pendubot/task.py:Pendubot-v0
columns:
  qpos: [pos_meas1, pos_meas2]
  qvel: [vel_meas1, vel_meas2]
  ctrl: [tau_con1, tau_con2]
