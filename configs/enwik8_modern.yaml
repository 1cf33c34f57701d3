# Ours, and untried: the modern recipe at enwik8_base's size, for cards. Nobody has trained it, so tune lr first.
dataset: enwik8

block: modern
n_layer: 12
d_model: 512
n_head: 8
d_head: 64
d_inner: 2048
dropout: 0.1
tie_weight: false
ngrams: [2, 3, 4, 5, 6, 8]
ngram_rows: 32768
ngram_width: 16
ngram_dropout: 0.1

batch_size: 22
tgt_len: 512
mem_len: 512
eval_tgt_len: 128

optim: muon
lr: 0.003
weight_decay: 0.05
adam_lr: 0.0006
embedding_lr: 0.001
beta2: 0.95
clip: 1
scheduler: wsd
cooldown: 0.4
warmup_step: 500
max_step: 200000
