run:
  dir: plain
data:
  train: train
  heldout: heldout
  sequences_per_unit: 4
model:
  layers: 1
  width: 8
  heads: 1
  kv_heads: 1
  head_size: 8
  mlp_width: 8
  rope_theta: 10000.0
  norm_epsilon: 1.0e-06
  family: gemma
  tied_embeddings: true
  context_length: null
  rope_factor: 1.0
  rope_low_turns: 1.0
  rope_high_turns: 4.0
  rope_original_length: 8192
  lora_rank: 0
  lora_alpha: 16.0
  lora_targets: all
  vocab_size: 260
  sequence_length: 16
  bos_id: 2
  dtype: float32
  scan_layers: false
  remat: false
  attention: auto
  max_logits: 33554432
privacy:
  batch_size: 4
  steps: 3
  delta: null
  epsilon: null
  noise_multiplier: 1.0
  max_batch_size: null
  clip_norm: 0.1
  enabled: true
  dataset_size: null
  bands: 1
  early_batch_sizes: []
  early_steps: []
  curve_share: 0.0
  curve_max_loss: 16.0
optimizer:
  name: sgd
  learning_rate: 0.02
  warmup_steps: 0
  decay: cosine
  final_fraction: 0.0
  momentum: 0.9
  beta2: 0.999
  epsilon: 1.0e-08
  weight_decay: 0.0
  proximal: 0.0
  subtract_noise: false
  noise_floor: 0.1
  average: 0.0
train:
  microbatch_size: 32
  clipping: auto
  checkpoint_every: 25
  keep_checkpoints: 1
  heldout_sequences: null
  stop_after: 2
  seed: 0
  init_from: null
  earlier_data: overlapping
  loss_on: all
debug:
  seed: null
  raw_metrics: false
  nan_check: false
  profile: false
mesh:
  data: auto
  fsdp: auto
  model: 1
