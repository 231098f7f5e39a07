# A flow policy from a LeRobot data set of 14 episodes, of which the last three are held out.
name: banana
store: store
model:
  path: HuggingFaceTB/SmolVLM-256M-Instruct
  processor: {do_image_splitting: false}
data:
  train:
    - path: banana
      robot: {action: {arm: "action[0:6]", gripper: "action[6]"}, episodes: [0, 11]}
  eval:
    - path: banana
      robot: {action: {arm: "action[0:6]", gripper: "action[6]"}, episodes: [11, 14]}
objective: {kind: action, horizon: 8}
train: {epochs: 3, batch_size: 8, group_lr: {expert: 5.0e-4}}
