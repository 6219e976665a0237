# A benchmark shape with short sequences and a large vocabulary, where book-keeping wins.
model:
  layers: 4
  width: 512
  heads: 4
  kv_heads: 1
  head_size: 128
  mlp_width: 2048
  vocab_size: 32000
  sequence_length: 128
  scan_layers: false
privacy:
  epsilon: 2.0
  delta: 1.0e-6
  batch_size: 64
  steps: 1000
