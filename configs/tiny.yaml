# Ours: a few minutes on two CPU cores, on the embedded corpus. `txl train` alone runs it.
dataset: demo

n_layer: 2
d_model: 128
n_head: 4
d_head: 32
d_inner: 512

batch_size: 32
tgt_len: 64
mem_len: 64
eval_tgt_len: 64

lr: 0.003
warmup_step: 100
max_step: 1000
log_interval: 50
eval_interval: 500
