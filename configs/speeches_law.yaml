# The sweep behind the shipped law.
base: sweep
run:
  dir: runs/speeches_law
sweep:
  widths: [16, 32, 48, 64, 240]
  large_from: 240
  large_steps: [100, 160, 250]
  large_batch_sizes: [64, 32, 16]
recipes:
  from_scratch:  # The config of that name, with bands of the run's own choice.
    settings:
      - model.layers=1
      - model.heads=1
      - model.head_size=64
      - model.mlp_width=128
      - model.init=local
      - model.attention_bias=true
      - model.tied_embeddings=false
      - privacy.bands=auto
      - optimizer.decay=linear
      - optimizer.average=0
      - optimizer.momentum=0.7
      - optimizer.subtract_noise=true
    epsilon: 2
    widths: [64, 64, 128]
    batch_sizes: [512, 128, 256]
    steps: [120, 480, 120]
    learning_rates: [0.012, 0.03, 0.075]
