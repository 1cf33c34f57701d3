# Ours: an untuned starting point for a few megabytes of your own text, in any language.
# Give --datadir. It reads bytes; for subwords add --tokenizer sentencepiece --vocab_size 8000.
dataset: text

n_layer: 4
d_model: 192
n_head: 4
d_head: 48
d_inner: 768
dropout: 0.1

batch_size: 16
tgt_len: 128
mem_len: 128
eval_tgt_len: 128

lr: 0.002
warmup_step: 200
max_step: 5000
log_interval: 50
eval_interval: 500
