# The paper's 12-layer model for enwik8: 41M parameters.
# Source: kimiyoung/transformer-xl at 44781ed, pytorch/run_enwik8_base.sh
dataset: enwik8

n_layer: 12
d_model: 512
n_head: 8
d_head: 64
d_inner: 2048
dropout: 0.1

batch_size: 22
tgt_len: 512
mem_len: 512
eval_tgt_len: 128

lr: 0.00025
max_step: 400000

test_tgt_len: 80
test_mem_len: 2100
test_clamp_len: 820
test_same_length: true
