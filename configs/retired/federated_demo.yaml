# federated_demo as it was before the server had an optimizer. A federation that began with it resumes with this.
run:
  dir: runs/federated_demo
data:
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
federation:
  rounds: 20

# Every silo's defaults. Each calibrates its noise to the rounds times its own local steps.
privacy:
  epsilon: 2.0
  batch_size: 256
  clip_norm: 0.1
optimizer:
  name: muon
  learning_rate: 0.03
  warmup_steps: 4
train:
  microbatch_size: 32
  heldout_sequences: 1024

silos:
  early:
    data: {train: "speeches:1850-1899"}
    silo: {local_steps: 6}
  middle:
    data: {train: "speeches:1900-1969"}
    silo: {local_steps: 4}
  late:
    data: {train: "speeches:1970-2099"}
    silo: {local_steps: 2}
