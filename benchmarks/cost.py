"""Estimate what the paper's runs cost, by counting their matrix products. It trains nothing, and prints Markdown."""

import argparse
from dataclasses import asdict

from jobs import Job

from txl.config import load_config
from txl.data import resolve_clusters, standard_size

PUBLISHED = {  # Dai et al. 2019, tables 1 to 4
    "enwik8_base": "1.06 bpc",
    "enwik8_large": "0.99 bpc",
    "text8_large": "1.08 bpc",
    "wt103_base": "24.0 ppl",
    "wt103_large": "18.3 ppl",
    "lm1b_base": "23.5 ppl",
    "lm1b_large": "21.8 ppl",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tflops", type=float, default=10, help="what one card sustains, in TFLOP/s [10]")
    tflops = parser.parse_args().tflops
    if not tflops > 0:
        parser.error("--tflops must be above 0")
    print(f"| preset | the paper's result | tokens trained on | EFLOP | card-days at {tflops:g} TFLOP/s |")
    print("| --- | --: | --: | --: | --: |")
    for preset, result in PUBLISHED.items():
        config = load_config(preset)
        n_token = standard_size(config.dataset)
        head_rows = (*resolve_clusters(config, n_token, None).cutoffs, n_token)[0]
        tokens = config.max_step * config.batch_size * config.tgt_len
        flops = tokens * Job("train", asdict(config)).flops_per_token(head_rows)
        cells = (f"`{preset}`", result, f"{tokens / 1e9:.1f} billion", f"{flops / 1e18:,.1f}")
        print(f"| {' | '.join(cells)} | {flops / (tflops * 1e12) / 86400:,.0f} |")


if __name__ == "__main__":
    main()
