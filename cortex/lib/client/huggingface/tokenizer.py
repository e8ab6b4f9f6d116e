"""Turns texts and pairs into the tokens that `transformers` would give a model."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import numpy as np
from msgspec import Meta, Struct
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, processors

from cortex.lib.client.huggingface.repository import TOKENIZER, TOKENIZER_CONFIG, Repository
from cortex.lib.errors import InputError
from cortex.lib.tensor.signature import Array
from cortex.lib.wording import quote

BATCH_TOKENS = 1024  # in one run of an encoder, unless a single text has more
SENTENCE_CONFIG = "sentence_bert_config.json"

_CHARACTERS_PER_TOKEN = 4  # in English; only the sizes of batches depend on it
_CHARACTERS_PER_BATCH = 250_000  # splitting so many takes about as long as running a batch
# By model_type, for a model that does not name its tokenizer's class.
_CLASSES = {"bert": "Bert", "distilbert": "Bert", "roberta": "Roberta", "xlm-roberta": "XLMRoberta"}
# The classes that give both texts of a pair the type 0. The first two have no rules of their own.
_WITHOUT_TYPES = ("PreTrained", "TokenizersBackend", "DistilBert", "MPNet", "Roberta", "XLMRoberta")
# These models count positions from just after the id of their padding.
_OFFSET_POSITIONS = ("roberta", "xlm-roberta", "camembert", "mpnet")
_BERT_TOKENS = {name: f"[{name.upper()}]" for name in ("unk", "sep", "pad", "cls", "mask")}
_ROBERTA_TOKENS = {"unk": "<unk>", "sep": "</s>", "pad": "<pad>", "cls": "<s>", "mask": "<mask>"}
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


class Truncation(Struct, frozen=True):
    """Holds the parameters that say what happens to a text that is over the length limit."""

    truncate: bool = True  # if false, the request is refused
    truncation_direction: Annotated[str, Meta(pattern="(?i)^(left|right)$")] | None = None


class Tokens(Struct):
    """Holds one text or pair as the model takes it."""

    ids: list[int]
    types: list[int]


class TextTokenizer:
    """Adds the special tokens and the length limit to a tokenizer. Threads may share it.

    It cuts texts itself, since the library's limit is a setting that all callers would share.
    """

    def __init__(self, repository: Repository, tokenizer: Any, *, has_token_types: bool) -> None:
        sentence, config = repository.read(SENTENCE_CONFIG), repository.read(TOKENIZER_CONFIG)
        self.limit = length_limit(repository)
        saved_side = (tokenizer.truncation or {}).get("direction", "right")
        self._side: str = config.get("truncation_side", saved_side)
        tokenizer.no_truncation()
        tokenizer.no_padding()
        if sentence.get("do_lower_case"):
            steps = filter(None, [normalizers.Lowercase(), tokenizer.normalizer])
            tokenizer.normalizer = normalizers.Sequence(list(steps))
        self._tokenizer = tokenizer
        self._single = _template(tokenizer.encode("a"), has_token_types)
        self._pair = _template(tokenizer.encode("a", "b"), has_token_types)

    def encode(
        self,
        firsts: Sequence[str],
        seconds: Sequence[str | None] | None,
        truncation: Truncation,
        second_limit: int | None = None,
    ) -> list[Tokens]:
        """Return the tokens of texts, or of pairs where there is a second. Raises InputError."""
        seconds = seconds or [None] * len(firsts)
        texts = list({*firsts, *seconds} - {None})  # a reranker's query is in every pair
        encodings = self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        ids = {text: each.ids for text, each in zip(texts, encodings, strict=True)}
        keeps_end = (truncation.truncation_direction or self._side).lower() == "left"
        encoded = []
        for first, second in zip(firsts, seconds, strict=True):
            parts = [ids[first]] if second is None else [ids[first], ids[second][:second_limit]]
            template = self._single if second is None else self._pair
            special = len(template) - len(parts)
            if (length := special + sum(map(len, parts))) > self.limit:
                if not truncation.truncate:
                    raise InputError(
                        f"{quote(second or first)} makes {length:,} tokens, and the model takes "
                        f"{self.limit:,}; shorten it, or leave out truncate"
                    )
                kept = _lengths_to_keep(list(map(len, parts)), self.limit - special)
                cuts = zip(parts, kept, strict=True)
                parts = [x[len(x) - count :] if keeps_end else x[:count] for x, count in cuts]
            encoded.append(_fill(template, parts))
        return encoded

    def prompt_length(self, prompt: str) -> int:
        """Return how many tokens at the start of a text belong to its prompt, or precede it."""
        ends_with_special = self._single[-1][0] is None
        return len(self.encode([prompt], None, Truncation())[0].ids) - ends_with_special

    def batch_shares(self, feed: Mapping[str, Any]) -> Array:
        """Estimate from its texts' lengths the share of a full batch that each row takes."""
        columns = (x for x in feed.values() if type(x) is np.ndarray)
        lengths = sum(np.fromiter(map(len, x), float, len(x)) for x in columns)
        tokens = np.minimum(lengths / _CHARACTERS_PER_TOKEN + len(self._single), self.limit)
        return np.asarray(tokens / BATCH_TOKENS + lengths / _CHARACTERS_PER_BATCH)


# Each item is a text's place in the pair or else None, a special token's id, and the token type.
_Template = list[tuple[int | None, int, int]]


def _template(sample: Any, has_types: bool) -> _Template:
    """Return where special tokens and texts go, as a sample's encoding shows it."""
    template: _Template = []
    for place, id, kind in zip(sample.sequence_ids, sample.ids, sample.type_ids, strict=True):
        if place is None or not template or template[-1][0] != place:
            template.append((place, id, kind if has_types else 0))
    return template


def _fill(template: _Template, parts: Sequence[list[int]]) -> Tokens:
    tokens = Tokens([], [])
    for place, id, kind in template:
        ids = [id] if place is None else parts[place]
        tokens.ids += ids
        tokens.types += [kind] * len(ids)
    return tokens


def _lengths_to_keep(lengths: list[int], room: int) -> list[int]:
    """Return how many tokens stay of a text, or of a pair, whose longer text loses them first."""
    if len(lengths) == 1:
        return [room]
    shorter = min(*lengths, room // 2)
    return [room - shorter, shorter] if lengths[0] > lengths[1] else [shorter, room - shorter]


def first_position(config: Mapping[str, Any]) -> int:
    """Return the position that a model gives to a text's first token."""
    return config.get("pad_token_id", 1) + 1 if config.get("model_type") in _OFFSET_POSITIONS else 0


def length_limit(repository: Repository) -> int:
    """Return the most tokens that a model reads. Raises ModelError.

    The limit in tokenizer.json does not count: it is whatever was last used before saving.
    """
    config, tokenizer = repository.config, repository.read(TOKENIZER_CONFIG)
    stated = repository.read(SENTENCE_CONFIG).get("max_seq_length")
    stated = stated or tokenizer.get("model_max_length") or tokenizer.get("max_len") or math.inf
    positions = config.get("max_position_embeddings") or config.get("n_positions") or -1
    limit = min(stated, positions - first_position(config) if positions > 0 else math.inf)
    if limit > 2**31:
        raise repository.error(
            f"it has no length limit; set model_max_length in {TOKENIZER_CONFIG}"
        )
    return int(limit)


def read_tokenizer(repository: Repository) -> tuple[Any, bool]:
    """Return a model's tokenizer, and whether the model is given its token types.

    For the classes that it knows, `transformers` takes only the vocabulary from tokenizer.json,
    and the rules from tokenizer_config.json. Where the two files differ, so must we.
    """
    config = repository.read("special_tokens_map.json") | repository.read(TOKENIZER_CONFIG)
    named = config.get("tokenizer_class") or repository.config.get("tokenizer_class") or ""
    kind = re.sub(r"(Tokenizer)?(Fast)?$", "", named, count=1)
    kind = kind or _CLASSES.get(repository.config.get("model_type", ""), "")
    if TOKENIZER in repository.files.names:
        tokenizer = Tokenizer.from_file(str(repository.files.folder / TOKENIZER))
    else:
        tokenizer = _from_vocabulary(repository, kind, config)
    if kind in ("Bert", "DistilBert"):
        tokenizer.normalizer = normalizers.BertNormalizer(
            handle_chinese_chars=config.get("tokenize_chinese_chars", True),
            strip_accents=config.get("strip_accents"),
            lowercase=config.get("do_lower_case", True),
        )
        tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    elif kind == "Roberta":
        tokenizer.normalizer = None
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(config.get("add_prefix_space", False))
    elif kind == "XLMRoberta":
        tokenizer.normalizer = _character_map(tokenizer.normalizer)
        scheme = "always" if config.get("add_prefix_space", True) else "never"
        steps = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(prepend_scheme=scheme)]
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    added = sorted(config.get("added_tokens_decoder", {}).items(), key=lambda item: int(item[0]))
    tokenizer.add_tokens([_added_token(token) for _, token in added])
    names = config.get("model_input_names")
    return tokenizer, "token_type_ids" in names if names else kind not in _WITHOUT_TYPES


def _from_vocabulary(repository: Repository, kind: str, config: Mapping[str, Any]) -> Any:
    """Build the tokenizer of a model that was saved before tokenizer.json existed."""
    folder, names = repository.files.folder, {*repository.files.names}
    is_bert = kind in ("Bert", "DistilBert") and "vocab.txt" in names
    if not (is_bert or (kind == "Roberta" and {"vocab.json", "merges.txt"} <= names)):
        raise repository.error(
            f"it has no {TOKENIZER}; write one with "
            "AutoTokenizer.from_pretrained(NAME).save_pretrained(FOLDER)"
        )
    defaults = _BERT_TOKENS if is_bert else _ROBERTA_TOKENS
    special = {k: _added_token(config.get(f"{k}_token") or x) for k, x in defaults.items()}
    model: Any
    if is_bert:
        vocabulary = str(folder / "vocab.txt")
        model = models.WordPiece.from_file(vocabulary, unk_token=special["unk"].content)
    else:
        model = models.BPE.from_file(str(folder / "vocab.json"), str(folder / "merges.txt"))
    tokenizer = Tokenizer(model)
    added = repository.read("added_tokens.json")
    tokenizer.add_tokens(sorted(added, key=added.get))
    tokenizer.add_special_tokens(list(special.values()))
    ends = [(x.content, tokenizer.token_to_id(x.content)) for x in (special["sep"], special["cls"])]
    processor: Any = processors.BertProcessing if is_bert else processors.RobertaProcessing
    tokenizer.post_processor = processor(*ends)
    return tokenizer


def _added_token(saved: str | Mapping[str, Any]) -> Any:
    if isinstance(saved, str):
        return AddedToken(saved, special=True)
    return AddedToken(saved["content"], **{k: saved[k] for k in _TOKEN_FLAGS if k in saved})


def _character_map(normalizer: Any) -> Any:
    """Return the step of a normalizer that holds SentencePiece's table of characters, or None."""
    steps: Any = normalizer if isinstance(normalizer, normalizers.Sequence) else [normalizer]
    return next((x for x in steps if isinstance(x, normalizers.Precompiled)), None)
