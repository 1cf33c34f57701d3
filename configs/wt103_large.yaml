# The 18-layer model for WikiText-103: 285M parameters.
# Source: kimiyoung/transformer-xl at 44781ed, pytorch/run_wt103_large.sh
dataset: wt103

n_layer: 18
d_model: 1024
n_head: 16
d_head: 64
d_inner: 4096
dropout: 0.2
dropatt: 0.2
adaptive: true  # the corpus brings its cutoffs: 20000, 40000, 200000
div_val: 4

batch_size: 128
tgt_len: 384
mem_len: 384
eval_tgt_len: 128

lr: 0.00025
warmup_step: 16000
max_step: 4000000

test_tgt_len: 128
test_mem_len: 1600
test_clamp_len: 1000
test_same_length: true
