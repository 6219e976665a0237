# VaultGemma 1B as its released weights are, with a key-value head for each query head: 1,038,741,120 parameters.
base: vaultgemma_1b.yaml
run:
  dir: runs/vaultgemma_1b_released
model:
  kv_heads: 4
