# The demo, with the best recipe of docs/results.md. Give it data.train and data.heldout to use your own text.
base: tiny
privacy:
  bands: 16
  curve_share: 0.1
optimizer:
  name: adamw
  learning_rate: 0.04
  decay: linear
  momentum: 0.7
  subtract_noise: true
