# The paper's 24-layer model for text8: 277M parameters.
# Source: kimiyoung/transformer-xl at 44781ed, pytorch/run_text8_large.sh
base: enwik8_large
dataset: text8
warmup_step: 0  # as that script has it; the authors' TensorFlow script warms up for 4000 steps
