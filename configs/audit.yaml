# For `vaultgemma audit audit`: it needs no data. At this shape the key and value matrices are clipped by vmap, and the
# others by book-keeping.
model:
  layers: 1
  width: 64
  heads: 4
  kv_heads: 1
  head_size: 16
  mlp_width: 64
  sequence_length: 16
  scan_layers: false
privacy:
  epsilon: 1.0
  delta: 1.0e-5
  batch_size: 5000  # With these steps, room for 100,000 gradient canaries that are each sampled about twice.
  steps: 40
optimizer:
  learning_rate: 0.01  # For text canaries.
