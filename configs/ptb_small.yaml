# Ours, not the paper's: an untuned starting point for Penn Treebank.
dataset: ptb

n_layer: 4
d_model: 256
n_head: 4
d_head: 64
d_inner: 1024
dropout: 0.3
dropatt: 0.1

batch_size: 32
tgt_len: 64
mem_len: 64
eval_tgt_len: 64

lr: 0.001
warmup_step: 500
max_step: 10000
eval_interval: 500
