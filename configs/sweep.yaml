# A sweep of small models on the demo's text. Give it data.train and data.heldout, both public, and sizes near those that
# you mean to train. speeches_law.yaml adds a large model and a recipe.
run:
  dir: runs/sweep
data:
  train: speeches:train
  heldout: speeches:heldout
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
sweep:
  label: State of the Union speeches from 1850 on
  widths: [16, 32, 48, 64]
  ratios: [0.0006, 0.0013, 0.003]
  learning_rates: [0.008, 0.02, 0.05, 0.125]
  steps: [160, 250, 400, 640]
  batch_size: 64
  clip_norm: 0.1
optimizer:
  name: adamw
  warmup_steps: 10
  decay: none  # The average takes the place of a decay, so that one run gives the loss at every length.
  average: 0.999
train:
  microbatch_size: 8
  checkpoint_every: 1000
  heldout_sequences: 2048
