# The paper's 24-layer model for One Billion Word.
# Source: kimiyoung/transformer-xl at 44781ed, pytorch/run_lm1b_large.sh
base: lm1b_base

n_layer: 24
d_model: 1280
n_head: 16
d_head: 80
d_inner: 8192
dropout: 0.05
dropatt: 0.05

batch_size: 512

warmup_step: 30000
max_step: 1200000

test_batch_size: 8
