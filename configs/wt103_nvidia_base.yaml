# NVIDIA's recipe for WikiText-103, for which it reports a test perplexity of 23.24. It has not been run with txl.
# Source: NVIDIA/DeepLearningExamples at 1d4211f, PyTorch/LanguageModeling/Transformer-XL/pytorch/wt103_base.yaml
dataset: wt103

n_layer: 16
d_model: 512
n_head: 8
d_head: 64
d_inner: 2048
dropout: 0.1
cutoffs: [19997, 39997, 199997]
tie_projs: [false, true, true, true]

batch_size: 256
tgt_len: 192
mem_len: 192
eval_tgt_len: 192
roll: true

optim: lamb
lamb_max_norm: 10
lr: 0.01
eta_min: 0.001
warmup_step: 1000
max_step: 40000
eval_interval: 5000

test_tgt_len: 64
test_mem_len: 640
test_clamp_len: 400
test_same_length: true
