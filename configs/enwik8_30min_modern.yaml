# Ours: the modern recipe for half an hour on two CPU cores, scoring included, on the first 4 MB of enwik8.
# See docs/evidence.md.
base: tiny_modern
dataset: enwik8

n_layer: 4
d_model: 192
n_head: 4
d_head: 48
d_inner: 576
ngram_width: 12
ngram_dropout: 0.2

batch_size: 24
tgt_len: 96
mem_len: 128
eval_tgt_len: 96
roll: true

lr: 0.01
embedding_lr: 0.008
adam_weight_decay: 0.2
max_step: 2200
log_interval: 100
eval_interval: 2200

test_batch_size: 1
