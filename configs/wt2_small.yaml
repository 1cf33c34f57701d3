# Ours, not the paper's: an untuned starting point for WikiText-2.
base: ptb_small
dataset: wt2
adaptive: true  # cutoffs come from the word counts
max_step: 20000
eval_interval: 1000
