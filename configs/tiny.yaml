# The demo's model with plain DP-SGD: minutes on two CPU cores. demo.yaml has a better recipe for it.
run:
  dir: runs/tiny
model:
  layers: 2
  width: 64
  heads: 4
  kv_heads: 1
  head_size: 16
  mlp_width: 256
  vocab_size: 1024
  sequence_length: 32
  scan_layers: false
privacy:
  epsilon: 2.0
  batch_size: 512
  steps: 200
  clip_norm: 0.1
optimizer:
  name: muon
  learning_rate: 0.02
  warmup_steps: 10
train:
  microbatch_size: 32
  checkpoint_every: 25
