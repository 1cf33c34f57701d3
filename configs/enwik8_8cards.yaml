# enwik8_base with three streams on each of 8 cards. The paper's 22 also run there, but leave two places empty.
# Source of the batch size: kimiyoung/transformer-xl at 44781ed, tf/scripts/enwik8_base_gpu.sh
base: enwik8_base
batch_size: 24
