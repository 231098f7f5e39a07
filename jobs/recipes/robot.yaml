# A flow policy from a LeRobot data set of 14 episodes, of which the last three are held out.
# Small pictures and every sixth frame let it train on a CPU.
name: banana
store: store
model:
  path: HuggingFaceTB/SmolVLM-256M-Instruct
  processor:
    do_image_splitting: false
    size: {longest_edge: 256}
    max_image_size: {longest_edge: 256}
    image_seq_len: 16
data:
  train:
    - path: banana
      robot: {action: {arm: "action[0:6]", gripper: "action[6]"}, episodes: [0, 11], stride: 6}
  eval:
    - path: banana
      robot: {action: {arm: "action[0:6]", gripper: "action[6]"}, episodes: [11, 14], stride: 6}
objective: {kind: action, horizon: 8}
train: {epochs: 7, batch_size: 4, group_lr: {expert: 5.0e-4}}
