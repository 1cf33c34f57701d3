# The paper's 24-layer model for enwik8: 277M parameters.
# Source: kimiyoung/transformer-xl at 44781ed, pytorch/run_enwik8_large.sh
dataset: enwik8

n_layer: 24
d_model: 1024
n_head: 8
d_head: 128
d_inner: 3072
dropout: 0.15
dropatt: 0.15

batch_size: 64
tgt_len: 768
mem_len: 768
eval_tgt_len: 128

lr: 0.00025
warmup_step: 4000
max_step: 400000

test_tgt_len: 128
test_mem_len: 3800
test_clamp_len: 1000
test_same_length: true
