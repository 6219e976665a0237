run: {dir: run}
data: {heldout: heldout}
model: {layers: 1, width: 4, heads: 1, head_size: 4, mlp_width: 8}
federation: {rounds: 3, optimizer: adamw, learning_rate: 0.01, average: 0.5}
privacy: {batch_size: 8, max_batch_size: 24, noise_multiplier: 2.0, delta: 1e-4}
train: {microbatch_size: 8, keep_checkpoints: 1}
silos:
  a: {data: {train: a}, silo: {local_steps: 1}}
  b: {data: {train: b}, silo: {local_steps: 2}}
