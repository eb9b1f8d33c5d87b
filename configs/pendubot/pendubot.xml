<mujoco model="pendubot">
  <!-- As on the drawing: 0.6 kg at the tip of each link, with ideal joints and motors. -->
  <option timestep="0.002" integrator="implicitfast"/>
  <default>
    <joint axis="1 0 0"/>
    <geom type="capsule" size="0.015" contype="0" conaffinity="0"/>
    <motor ctrlrange="-6 6"/>
  </default>
  <worldbody>
    <light pos="2 0 1" dir="-1 0 0"/>
    <camera name="track" pos="1.5 0 0" xyaxes="0 1 0 0 0 1"/>
    <body name="link1">
      <inertial mass="0.6" pos="0 0 -0.2" diaginertia="0.002 0.002 0.002"/>
      <joint name="shoulder"/>
      <geom fromto="0 0 0 0 0 -0.2"/>
      <body name="link2" pos="0 0 -0.2">
        <inertial mass="0.6" pos="0 0 -0.3" diaginertia="0.002 0.002 0.002"/>
        <joint name="elbow"/>
        <geom fromto="0 0 0 0 0 -0.3"/>
      </body>
    </body>
  </worldbody>
  <actuator>
    <motor name="shoulder" joint="shoulder"/>
    <motor name="elbow" joint="elbow"/>
  </actuator>
</mujoco>
