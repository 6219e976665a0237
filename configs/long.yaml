# A benchmark shape whose sequences are long for its width, where vmap wins.
base: short.yaml
model:
  width: 256
  head_size: 64
  mlp_width: 1536
  vocab_size: 8192
  sequence_length: 512
