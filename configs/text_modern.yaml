# Ours: the modern recipe for a few megabytes of your own text, in any language. Give --datadir.
# It reads 8 million bytes. For a text of under 2 MB, lower --max_step or raise --ngram_dropout.
base: tiny_modern
dataset: text

n_layer: 4
ngram_dropout: 0.3
adam_weight_decay: 0.3

max_step: 4000
eval_interval: 500
roll: true
