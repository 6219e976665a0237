# Three silos, each with an era of the demo's speeches and its own number of local steps: minutes on a CPU.
# For your own text, give data.heldout and each silos.NAME.data.train a prepared folder.
run:
  dir: runs/federated_demo
data:
  heldout: speeches:heldout
model:  # That of from_scratch.
  layers: 1
  width: 64
  heads: 1
  kv_heads: 1
  head_size: 64
  mlp_width: 128
  vocab_size: 1024
  sequence_length: 32
  scan_layers: false
  init: local
  attention_bias: true
  tied_embeddings: false
federation:
  rounds: 96
  optimizer: adamw
  learning_rate: 0.03
  warmup_rounds: 6
  momentum: 0.7
  decay: linear
  final_fraction: 0.3
  subtract_noise: true
  average: 0.9

# Every silo's defaults. Each makes plain SGD steps, and calibrates its noise to the rounds times its own local steps.
privacy:
  epsilon: 2.0
  batch_size: 128
  clip_norm: 0.1
  bands: auto
train:
  microbatch_size: 32
  heldout_sequences: 1024

# A silo with more text makes more steps, so that all read theirs about equally often.
silos:
  early:
    data: {train: "speeches:1850-1914"}
    silo: {local_steps: 3}
  middle:
    data: {train: "speeches:1915-1984"}
    silo: {local_steps: 2}
  late:
    data: {train: "speeches:1985-2099"}
    silo: {local_steps: 1}
