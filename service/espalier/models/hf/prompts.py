"""From the text of a checkpoint's prompts, through its own tokenizer, to a layout of token IDs."""

import re
import string
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from espalier.arrays import Ints
from espalier.errors import InvalidInput
from espalier.models.hf.layout import Layout
from espalier.models.hf.library import Tokenizer, chat_text

_HISTORY = "{history}"
_CODE_LIMIT = 200_000  # A level has a logit for every code up to its largest.
_BEGIN, _END = "<|sid_begin|>", "<|sid_end|>"  # OpenOneRec's markers.
_NO_REASONING = re.compile(r"<think>\s*</think>")


@dataclass(frozen=True)
class PromptFormat:
    """How prompts and answers were written when the checkpoint was trained. The defaults are TIGER's."""

    template: str = _HISTORY
    separator: str = ""
    history_length: int = 20
    sid_begin: str = ""  # Before each SID, the answer's too.
    sid_end: str = ""  # After each SID of the history.
    ending: str = "{eos}"  # After the answer's SID, and scored with it.
    chat: bool = False  # The template is a user's message, for the tokenizer's chat template.
    system: str = ""
    token_format: str = "<{letter}_{code}>"  # For SIDs that are given as bare numbers.

    def __post_init__(self) -> None:
        if (count := self.template.count(_HISTORY)) != 1:
            raise InvalidInput(f"the template must hold {_HISTORY} once, not {count} times")
        if "{code}" not in self.token_format:
            raise InvalidInput("--token-format must hold {code}")
        if self.system and not self.chat:
            raise InvalidInput("--system needs --chat")


def _spell(token_format: str, level: int, code: int) -> str:
    token = token_format.replace("{letter}", string.ascii_lowercase[level % 26])
    return token.replace("{level}", str(level)).replace("{code}", str(code))


class Prompter:
    """Writes prompts as text and tokenizes them whole, as the checkpoint's training did."""

    def __init__(
        self,
        form: PromptFormat,
        tokenizer: Tokenizer,
        codes: Ints,
        spellings: Sequence[Mapping[int, str]],
        decoder_start: int | None,
    ) -> None:
        """`codes` is [items, depth], padded with -1. `decoder_start` is None for a causal model."""
        self._form, self._tokenizer, self._codes = form, tokenizer, codes
        self._vocabulary: dict[str, int] = tokenizer.get_vocab()
        self._spellings = [
            self._spell_level(level, spellings[level] if spellings else {}) for level in range(codes.shape[1])
        ]
        self._cue = form.sid_begin if decoder_start is None else ""
        self.start = [] if decoder_start is None else [decoder_start, *self._encode(form.sid_begin)]

    def prompt(self, history: Ints) -> list[int]:
        """`history` is rows of the codes, oldest first."""
        return self._encode(self._prompt_text(history), special=not self._form.chat)

    def answer(self, row: int) -> list[int]:
        if "{eos}" in self._form.ending and self._tokenizer.eos_token is None:
            raise InvalidInput("the tokenizer has no EOS token; spell the ending out with --ending")
        ending = self._form.ending.replace("{eos}", self._tokenizer.eos_token or "")
        tokens = self._encode(self._text(row) + ending)
        return tokens[self._find(row, tokens)[0] :]

    def layout(self) -> Layout:
        """Cut a sample prompt at its SIDs, and check that the pieces give other prompts rightly too."""
        for row in (0, len(self._codes) - 1):  # The template may quote one SID as an example.
            sample, sid = self.prompt(np.full(2, row)), self._tokens(row)
            if len(places := self._find(row, sample)) == 2:
                break
        first, second = places[0], places[-1]
        layout = Layout(
            opening=sample[:first],
            between=sample[first + len(sid) : second],
            closing=sample[second + len(sid) :],
            empty=self.prompt(np.zeros(0, np.int64)) or [self._blank()],
            start=self.start,
            code_tokens=[
                [self._vocabulary[level[code]] if code in level else -1 for code in range(max(level) + 1)]
                for level in self._spellings
            ],
            ending=self.answer(row)[len(sid) :],
            lengths=np.unique((self._codes >= 0).sum(1)).tolist(),
        )
        for length in (1, 3, 50):
            rows = np.random.default_rng(length).integers(len(self._codes), size=length)
            if layout.prompt(self._codes[rows]) != self.prompt(rows):
                raise InvalidInput(
                    "the tokenizer merges SID tokens with the text around them; add them as tokens"
                )
        return layout

    def warnings(self) -> list[str]:
        """A tokenizer with OpenOneRec's markers is held to its prompt. A model of one's own may differ."""
        if _BEGIN not in self._vocabulary or _END not in self._vocabulary:
            return []
        form, text = self._form, self._prompt_text(np.zeros(1, np.int64))
        holds = {
            f"has {_BEGIN} before each SID: pass --sid-begin '{_BEGIN}'": form.sid_begin.endswith(_BEGIN),
            f"has {_END} after each SID: pass --sid-end '{_END}'": form.sid_end.startswith(_END),
            "scores nothing after a SID: pass --ending ''": form.ending == "" or form.ending.startswith(_END),
            "has one /no_think, and an empty <think> block before the answer: "
            "pass its qwen3_soft_switch.jinja2 as --chat-template, and leave both out of --template": bool(
                text.count("/no_think") == 1 and _NO_REASONING.search(text)
            ),
        }
        return [f"the tokenizer is OpenOneRec's, which {rule}" for rule, held in holds.items() if not held]

    def _prompt_text(self, history: Ints) -> str:
        form = self._form
        sids = form.separator.join(form.sid_begin + self._text(row) + form.sid_end for row in history)
        text = form.template.replace(_HISTORY, sids)
        if form.chat:
            turns = [{"role": "system", "content": form.system}] * bool(form.system)
            turns.append({"role": "user", "content": text})
            text = chat_text(self._tokenizer, turns)
        return text + self._cue

    def _spell_level(self, level: int, spelled: Mapping[int, str]) -> dict[int, str]:
        """The tokens of the codes in use, and those like them that the tokenizer has for later items."""
        tokens = {
            code: spelled.get(code) or _spell(self._form.token_format, level, code)
            for code in self._used(level)
        }
        if missing := [token for token in tokens.values() if token not in self._vocabulary]:
            others = f" and {len(missing) - 1} more of level {level + 1}" if len(missing) > 1 else ""
            fitting = None if spelled else self._fitting_format()
            remedy = f"; it has them all with --token-format '{fitting}'" if fitting else ""
            raise InvalidInput(f"the tokenizer lacks the SID token {missing[0]!r}{others}{remedy}")
        code, token = max(tokens.items())
        if code >= _CODE_LIMIT:
            raise InvalidInput(f"the SID token {token!r} has a code above the limit of {_CODE_LIMIT - 1:,}")
        before, _, after = token.rpartition(str(code))
        like = re.compile(f"{re.escape(before)}(0|[1-9][0-9]{{0,5}}){re.escape(after)}")
        added = filter(None, map(like.fullmatch, self._tokenizer.get_added_vocab()))
        return {int(match[1]): match[0] for match in added if int(match[1]) < _CODE_LIMIT} | tokens

    def _used(self, level: int) -> list[int]:
        return [code for code in np.unique(self._codes[:, level]).tolist() if code >= 0]

    def _fitting_format(self) -> str | None:
        """A token format in which the tokenizer has every code, taken from its tokens for the first."""
        used = [self._used(level) for level in range(self._codes.shape[1])]
        like = re.compile(rf"(.*[\W_])([a0])([\W_]*){used[0][0]}(\D*)")
        for match in filter(None, map(like.fullmatch, self._tokenizer.get_added_vocab())):
            before, mark, gap, after = match.groups()
            guess = before + ("{letter}" if mark == "a" else "{level}") + gap + "{code}" + after
            tokens = (_spell(guess, level, code) for level, codes in enumerate(used) for code in codes)
            if all(token in self._vocabulary for token in tokens):
                return guess
        return None

    def _text(self, row: int) -> str:
        return "".join(
            self._spellings[level][code] for level, code in enumerate(self._codes[row]) if code >= 0
        )

    def _tokens(self, row: int) -> list[int]:
        codes = enumerate(self._codes[row])
        return [self._vocabulary[self._spellings[level][code]] for level, code in codes if code >= 0]

    def _find(self, row: int, tokens: list[int]) -> list[int]:
        """Where the item's SID stands in `tokens`, without overlaps."""
        sid = self._tokens(row)
        places: list[int] = []
        for i in range(len(tokens)):
            if tokens[i : i + len(sid)] == sid and (not places or i >= places[-1] + len(sid)):
                places.append(i)
        if not places:
            raise InvalidInput(f"the tokenizer does not read {self._text(row)} as one token per code")
        return places

    def _blank(self) -> int:
        """What a causal model reads when its prompt would be empty."""
        tokens = (self._tokenizer.bos_token_id, self._tokenizer.eos_token_id, self._tokenizer.pad_token_id)
        return next((int(token) for token in tokens if token is not None), 0)

    def _encode(self, text: str, *, special: bool = False) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=special))
