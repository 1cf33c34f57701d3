"""Continue a prompt. The prompt and the new text go to stdout as they are made; the seed and speed to stderr.

examples:
  txl generate --ckpt_path runs/tiny --prompt "def " --length 300 --temperature 0.7
  txl generate --ckpt_path runs/tiny --prompt_file start.txt --top_p 0.9 --samples 4 --seed 1 --json
"""

import argparse
import itertools
import logging
from operator import itemgetter

from txl.cli.flags import add_settings, given_settings
from txl.cli.using import add_checkpoint_flag, add_device_flags, add_vocabulary_flags, print_json
from txl.errors import InputError
from txl.inference.overrides import LENGTHS

logger = logging.getLogger(__name__)

BETWEEN_SAMPLES = "-" * 40


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_checkpoint_flag(parser)
    prompt = parser.add_mutually_exclusive_group()
    prompt.add_argument("--prompt", default="", metavar="TEXT", help="the text to continue [the start of a line]")
    prompt.add_argument("--prompt_file", metavar="FILE", help="read the prompt from a file; - is stdin")
    parser.add_argument("--encoding", metavar="NAME", help="the file's encoding [UTF-8, or what a BOM says]")
    parser.add_argument("--length", type=int, default=200, metavar="N", help="new tokens in a sample [200]")
    parser.add_argument("--samples", type=int, default=1, metavar="N", help="continuations to write [1]")
    parser.add_argument("--seed", type=int, metavar="N", help="one seed gives one text [a new one each time]")
    parser.add_argument("--json", action="store_true", help="print one JSON object for each sample")
    sampling = parser.add_argument_group("Sampling, applied in this order")
    heat = sampling.add_mutually_exclusive_group()
    heat.add_argument("--temperature", type=float, default=1.0, metavar="X", help="divides the logits [1]")
    heat.add_argument("--greedy", action="store_const", dest="temperature", const=0.0, help="temperature 0")
    sampling.add_argument("--top_k", type=int, default=0, metavar="N", help="keep the N likeliest tokens [0: all]")
    sampling.add_argument("--top_p", type=float, default=1.0, metavar="X", help="keep the fewest that sum to X [1]")
    add_settings(parser.add_argument_group("Lengths; unset: those of `txl eval`"), (*LENGTHS, "batch_size"))
    add_vocabulary_flags(parser)
    add_device_flags(parser)


def run(args: argparse.Namespace) -> int:
    from txl.inference.sampling import Sampling
    from txl.inference.texts import read_prompt

    settings = given_settings(args)
    sampling = Sampling(temperature=args.temperature, top_k=args.top_k, top_p=args.top_p)
    if args.encoding and args.prompt_file is None:
        raise InputError("--encoding is that of --prompt_file. Give one, or leave it out.")
    prompt = args.prompt if args.prompt_file is None else read_prompt(args.prompt_file, args.encoding)

    from txl.api import load

    model = load(args.ckpt_path, **settings)
    generation = model.stream(prompt, args.length, samples=args.samples, seed=args.seed, **vars(sampling))
    samples = ((piece for _, piece in pieces) for _, pieces in itertools.groupby(generation, itemgetter(0)))
    if args.json:
        for text in ["".join(sample) for sample in samples]:
            facts = {"tokens": args.length, "seed": generation.seed, "tokens_per_s": generation.tokens_per_s}
            print_json({"prompt": prompt, "text": text, **facts})
        return 0
    for number, sample in enumerate(samples):
        print(f"{BETWEEN_SAMPLES}\n" * (number > 0) + prompt, end="")
        for piece in sample:
            print(piece, end="", flush=True)
        print(flush=True)
    tokens = args.length * args.samples
    logger.info("| %s tokens | seed %d | tokens_per_s %.1f", f"{tokens:,}", generation.seed, generation.tokens_per_s)
    return 0
