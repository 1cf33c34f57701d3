# The 12-layer model for text8: 41M parameters.
# Source: kimiyoung/transformer-xl at 44781ed, pytorch/run_text8_base.sh
base: enwik8_base
dataset: text8
