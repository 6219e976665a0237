run:
  dir: run/silos/a
data:
  train: a
  heldout: null
  sequences_per_unit: 4
model:
  layers: 1
  width: 4
  heads: 1
  kv_heads: 1
  head_size: 4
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
  scan_layers: true
  remat: false
  attention: auto
  max_logits: 33554432
privacy:
  batch_size: 8
  steps: 6
  delta: 0.0001
  epsilon: null
  noise_multiplier: 2.0
  max_batch_size: 24
  clip_norm: 1.0
  enabled: true
  dataset_size: null
  bands: 1
  early_batch_sizes: []
  early_steps: []
  curve_share: 0.0
  curve_max_loss: 16.0
optimizer:
  name: sgd
  learning_rate: 0.1
  warmup_steps: 0
  decay: none
  final_fraction: 0.0
  momentum: 0.5
  beta2: 0.999
  epsilon: 1.0e-08
  weight_decay: 0.0
  proximal: 0.0
  subtract_noise: false
  noise_floor: 0.1
  average: 0.0
train:
  microbatch_size: 8
  clipping: auto
  checkpoint_every: 100
  keep_checkpoints: 1
  heldout_sequences: null
  stop_after: null
  seed: 0
  init_from: null
  earlier_data: overlapping
  loss_on: all
debug:
  seed: 11036693746149293
  raw_metrics: false
  nan_check: false
  profile: false
mesh:
  data: auto
  fsdp: auto
  model: 1
