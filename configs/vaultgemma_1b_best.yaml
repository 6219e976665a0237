# The 1B model at the published budget, with the recipe of from_scratch.yaml. It has been compiled and never trained:
# its gain is an estimate from small models (docs/results.md), and its learning rate is untuned.
base: vaultgemma_1b.yaml
run:
  dir: runs/vaultgemma_1b_best
model:
  init: local
  attention_bias: true
  tied_embeddings: false  # 295 million more weights, and no more operations.
privacy:
  bands: auto
  noise_multiplier: null
optimizer:
  learning_rate: 1.5e-3
  decay: linear
  final_fraction: 0.0
  momentum: 0.7
  subtract_noise: true
