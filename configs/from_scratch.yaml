# The best recipe of docs/results.md for a run with no public text, at the demo's compute. Give it data.train and
# data.heldout. The model's last three keys bring most of the gain, and work at other shapes too.
base: tiny
run:
  dir: runs/from_scratch
model:
  layers: 1
  heads: 1
  head_size: 64
  mlp_width: 128
  init: local
  attention_bias: true
  tied_embeddings: false
privacy:
  batch_size: 850
  steps: 208
  bands: 16
optimizer:
  name: adamw
  learning_rate: 0.03
  decay: linear
  momentum: 0.7
  subtract_noise: true
