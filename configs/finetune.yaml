# LoRA on public weights, as in docs/finetuning.md. Prepare the data with --tokenizer set to the same model.
run:
  dir: runs/finetune
data:
  sequences_per_unit: 1
model:
  lora_rank: 4
  lora_alpha: 8
privacy:
  epsilon: 8.0
  batch_size: 32
  steps: 20
  clip_norm: 0.1
optimizer:
  name: adamw
  learning_rate: 0.005
  warmup_steps: 2
  decay: linear
train:
  init_from: HuggingFaceTB/SmolLM2-135M
  checkpoint_every: 20
  heldout_sequences: 100
