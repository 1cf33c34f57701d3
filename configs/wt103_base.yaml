# The paper's 16-layer model for WikiText-103: 151M parameters.
# Source: kimiyoung/transformer-xl at 44781ed, pytorch/run_wt103_base.sh
dataset: wt103

n_layer: 16
d_model: 410
n_head: 10
d_head: 41
d_inner: 2100
dropout: 0.1
adaptive: true  # the corpus brings its cutoffs: 20000, 40000, 200000

batch_size: 60
tgt_len: 150
mem_len: 150
eval_tgt_len: 150

lr: 0.00025
max_step: 200000

test_tgt_len: 64
test_mem_len: 640
test_clamp_len: 400
test_same_length: true
