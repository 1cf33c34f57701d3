# Ours: the best that we found for half an hour on two CPU cores, on the first 4 MB of enwik8. See docs/evidence.md.
dataset: enwik8

n_layer: 5
d_model: 192
n_head: 6
d_head: 32
d_inner: 768
pre_lnorm: true
init_std: 0.05
dropout: 0.05

batch_size: 12
tgt_len: 128
mem_len: 128
eval_tgt_len: 128

optim: adamw
weight_decay: 0.1
lr: 0.002
warmup_step: 200
max_step: 3600
eval_interval: 1800

test_tgt_len: 128
test_mem_len: 384
test_clamp_len: 255
test_batch_size: 2
