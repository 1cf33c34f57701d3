# NVIDIA's recipe for the 18-layer model, which reads a fortieth of the authors' tokens. NVIDIA reports a test
# perplexity of 18.17. It has not been run with txl.
# Source: NVIDIA/DeepLearningExamples at 1d4211f, PyTorch/LanguageModeling/Transformer-XL/pytorch/wt103_large.yaml
base: wt103_large

init_std: 0.005
cutoffs: [19997, 39997, 199997]
tie_projs: [false, true, true, true]
roll: true

optim: lamb
lamb_max_norm: 10
lr: 0.01
eta_min: 0.0001
max_step: 100000
eval_interval: 5000
