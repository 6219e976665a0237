# What `vaultgemma demo` runs: public text first, and then private steps with banded noise, at a lower rate than suits
# random weights. Give it data.public, data.train and data.heldout to use your own text.
base: tiny
model:
  heads: 2
  kv_heads: 2
  head_size: 32
  mlp_width: 128
  init: local
  attention_bias: true
  tied_embeddings: false
public:
  steps: 560
privacy:
  batch_size: 704
  steps: 80
  bands: 16
  curve_share: 0.1
optimizer:
  name: adamw
  learning_rate: 0.012
  warmup_steps: 3
  decay: linear
  momentum: 0.7
  subtract_noise: true
train:
  checkpoint_every: 40
