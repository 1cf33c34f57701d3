# Ours: the modern recipe, in the time that `tiny` takes. See docs/evidence.md.
dataset: demo

block: modern
n_layer: 2
d_model: 128
n_head: 4
d_head: 32
d_inner: 384
tie_weight: false
init_std: 0.05
ngrams: [2, 3, 4, 5, 6, 8]
ngram_rows: 32768
ngram_width: 8
ngram_dropout: 0.1

batch_size: 32
tgt_len: 64
mem_len: 64
eval_tgt_len: 64

optim: muon
lr: 0.014
weight_decay: 0.1
adam_lr: 0.003
embedding_lr: 0.006
beta2: 0.95
clip: 1
scheduler: wsd
cooldown: 0.6
warmup_step: 30
max_step: 900
log_interval: 50
eval_interval: 450
