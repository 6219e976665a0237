# The recipe of `vaultgemma finetune`, which puts in its own ε, batch size, steps and learning rate.
# docs/results.md says how it was tuned.
data:
  sequences_per_unit: 1
model:
  lora_rank: 8
  lora_alpha: 64
privacy:
  epsilon: 4.0
  batch_size: 45
  steps: 23
  clip_norm: 0.1
optimizer:
  name: adamw
  learning_rate: 0.0025
  warmup_steps: 2
  decay: linear
train:
  init_from: HuggingFaceTB/SmolLM2-135M-Instruct
