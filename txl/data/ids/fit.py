"""Notices for a tokenizer that does not fit the text, judged on a sample of it."""

import re
from collections.abc import Iterator
from pathlib import Path

from txl.data.ids.pieces import BYTE_PIECES, sample_lines
from txl.data.ids.schemes import Scheme

SAMPLE_BYTES = 1 << 18
MUCH_FALLBACK = 0.2  # of the text's bytes
# A run too long to be a word, or one of Thai, Lao, Burmese, Khmer, Chinese or Japanese, which have no spaces.
_UNSPACED = re.compile(r"\S{40,}|[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3001-\u9fff\uff00-\uffef]{6,}")


def misfits(scheme: Scheme, text: Path, is_users: bool) -> Iterator[str]:
    """`is_users` tells that the user brought the tokenizer. One that txl trains is lossless."""
    if not scheme.spaced and not (scheme.model and is_users):
        return
    lines = list(filter(None, sample_lines(text, SAMPLE_BYTES)))
    if scheme.spaced:
        if (share := sum(map(len, _UNSPACED.findall("\n".join(lines)))) / max(sum(map(len, lines)), 1)) > 0.5:
            yield (
                f"{share:.0%} of the text has no spaces between its words, so whole sentences become single tokens. "
                "Train with --tokenizer char or --tokenizer sentencepiece."
            )
        return
    cuts = [list(scheme.cut(line)) for line in lines]
    spelled = (b"".join(map(scheme.spell, cut)).decode(errors="replace") for cut in cuts)
    if changed := [(line, back) for line, back in zip(lines, spelled, strict=True) if back != line]:
        line, back = min(changed, key=lambda pair: len(pair[0]))
        yield (
            f"The tokenizer does not round-trip: {len(changed) / len(lines):.0%} of the lines decode to other text, "
            f"such as {line[:60]!r} to {back[:60]!r}. Its scores, bits per byte too, do not compare with those of a "
            "lossless one, which --tokenizer sentencepiece trains if given no --tokenizer_model."
        )
    fallen = sum(symbol in BYTE_PIECES for cut in cuts for symbol in cut)
    if (share := fallen / max(sum(len(line.encode()) for line in lines), 1)) > MUCH_FALLBACK:
        yield (
            f"The tokenizer has no pieces for {share:.0%} of the text, and falls back to bytes there. "
            "--tokenizer sentencepiece with no --tokenizer_model trains one that fits."
        )
