"""The symbols of a model, with the scheme that cuts text into them."""

import codecs
import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property

import numpy as np

from txl.data.ids.huggingface import HuggingFace
from txl.data.ids.pieces import Pieces
from txl.data.ids.schemes import BillionWords, Bytes, Enwik8, Scheme, Text8, Treebank, WikiText, Words
from txl.data.notices import printable
from txl.data.standard import STANDARD
from txl.errors import InputError

FORMAT = 1
SYMBOLS_FILE = "vocabulary.json"
MODEL_FILES = {Pieces.name: "sentencepiece.model", HuggingFace.name: "tokenizer.json"}
VOCABULARY_FILES = (SYMBOLS_FILE, *MODEL_FILES.values())


def make_scheme(name: str, lower_case: bool = False, model: bytes = b"") -> Scheme:
    if name == "word":
        return Words(lower_case)
    if name == "sentencepiece":
        return Pieces(model)
    if name == "huggingface":
        return HuggingFace(model)
    return {kind.name: kind for kind in (Scheme, Bytes, Enwik8, Text8, WikiText, Treebank, BillionWords)}[name]()


class Vocabulary:
    """Turns text into ids and back. A symbol's id is its place in `symbols`."""

    def __init__(self, symbols: Iterable[str], scheme: Scheme) -> None:
        self.symbols = tuple(symbols)
        self.scheme = scheme

    @classmethod
    def from_symbols(cls, symbols: Sequence[str], dataset: str) -> "Vocabulary":
        """From the authors' `idx2sym` of a standard corpus."""
        if dataset not in STANDARD:
            raise InputError(f"This vocabulary needs the corpus it came from: pass --dataset {', '.join(STANDARD)}.")
        if dataset == "enwik8" and not set(symbols) <= set(map(str, range(256))):
            raise InputError("This vocabulary is not enwik8's, whose symbols are byte values. Pass its own --dataset.")
        return cls(symbols, make_scheme(STANDARD[dataset].scheme))

    @classmethod
    def from_files(cls, files: Mapping[str, bytes]) -> "Vocabulary":
        try:
            stored = json.loads(files[SYMBOLS_FILE])
            if stored["format"] <= FORMAT:
                model = files.get(MODEL_FILES.get(stored["scheme"], ""), b"")
                scheme = make_scheme(stored["scheme"], stored["lower_case"], model)
                return cls(stored["symbols"], scheme)
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"The stored vocabulary is damaged ({error!r}). Restore it from a copy.") from error
        raise InputError(f"The vocabulary has format {stored['format']}, and this txl reads {FORMAT}. Upgrade txl.")

    def to_files(self) -> dict[str, bytes]:
        scheme = self.scheme
        stored = {"format": FORMAT, "scheme": scheme.name, "lower_case": scheme.lower_case, "symbols": self.symbols}
        files = {SYMBOLS_FILE: json.dumps(stored, ensure_ascii=False).encode()}
        return files | {MODEL_FILES[scheme.name]: scheme.model} if scheme.model else files

    def __len__(self) -> int:
        return len(self.symbols)

    @cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256(b"".join(self.to_files().values())).hexdigest()

    @cached_property
    def index(self) -> dict[str, int]:
        return {symbol: id_ for id_, symbol in enumerate(self.symbols)}

    @property
    def metric(self) -> str:
        """`bpc` or `ppl`."""
        return self.scheme.metric

    @cached_property
    def unknown_id(self) -> int | None:
        return self._first_id(self.scheme.unknown)

    @cached_property
    def line_start(self) -> int:
        """The id on which the first token of a lone line is conditioned."""
        return self._first_id(self.scheme.line_end, self.scheme.space) or 0

    def _first_id(self, *symbols: str | None) -> int | None:
        return next((self.symbols.index(symbol) for symbol in symbols if symbol in self.symbols), None)

    def ids_of(self, symbols: Iterable[str]) -> np.ndarray:
        """Symbols that the vocabulary lacks become `unknown_id`; if there is none, they are refused."""
        symbols = list(symbols)
        ids = [self.index.get(symbol, self.unknown_id) for symbol in symbols]
        if None in ids:
            lacking = list(dict.fromkeys(symbol for symbol, id_ in zip(symbols, ids, strict=True) if id_ is None))
            raise InputError(
                f"The text has {len(lacking)} symbol(s) that this {self.scheme.name} vocabulary lacks, such as "
                f"{', '.join(repr(self._readable(symbol)) for symbol in lacking[:5])}, and no id stands for unknown "
                "ones. Remove them, or use a model trained with --dataset text, which encodes anything."
            )
        return np.array(ids, np.int32)

    def encode(self, text: str) -> np.ndarray:
        """A prompt's ids. The last, unfinished line gets no end token."""
        return self.ids_of(self.scheme.cut(self.scheme.adapt(text, self.index)))

    def encode_line(self, line: str) -> np.ndarray:
        """The ids that follow `line_start` in one whole line, with its end token if the scheme has one."""
        ids = self.encode(line.rstrip("\r\n") + ("\n" if self.scheme.line_end else ""))
        return ids[1:] if self.scheme.name == "lm1b" else ids  # its opening <S> is line_start itself

    def decode(self, ids: Iterable[int]) -> str:
        decoder = self.decoder()
        return "".join(map(decoder.push, ids)) + decoder.flush()

    def decoder(self) -> "Decoder":
        return Decoder(self)

    def symbol(self, id_: int) -> str:
        """One id in printable form, for tables of tokens."""
        return printable(self._readable(self.symbols[id_]))

    def _readable(self, symbol: str) -> str:
        return symbol if self.scheme.spaced else self.scheme.spell(symbol).decode(errors="backslashreplace")


class Decoder:
    """Decodes ids one at a time, holding back the bytes of an unfinished character."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._symbols, self._scheme = vocabulary.symbols, vocabulary.scheme
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._in_line = False

    def push(self, id_: int) -> str:
        spelled = self._scheme.spell(self._symbols[id_])
        if self._scheme.spaced:
            was_in_line, self._in_line = self._in_line, spelled != b"\n"
            if was_in_line and self._in_line:
                spelled = b" " + spelled
            elif not was_in_line and not self._in_line and self._scheme.name == "lm1b":
                spelled = b""  # the <S> that opens a sentence
        return self._utf8.decode(spelled)

    def flush(self) -> str:
        return self._utf8.decode(b"", final=True)
