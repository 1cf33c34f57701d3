# The paper's 18-layer model for One Billion Word.
# Source: kimiyoung/transformer-xl at 44781ed, pytorch/run_lm1b_base.sh
dataset: lm1b

n_layer: 18
d_model: 1024
n_head: 8
d_head: 128
d_inner: 4096
adaptive: true  # the corpus brings its cutoffs: 60000, 100000, 640000
div_val: 4

batch_size: 224
tgt_len: 32
mem_len: 32
eval_tgt_len: 32

lr: 0.00025
warmup_step: 20000
max_step: 500000

test_tgt_len: 32
test_mem_len: 128
test_same_length: true
test_batch_size: 64
