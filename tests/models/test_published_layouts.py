"""Checkpoints as LETTER, LC-Rec and OpenOneRec save them give the prompts of their training."""

import json
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tokenizers
import torch
import transformers
from sentencepiece.sentencepiece_model_pb2 import ModelProto

from espalier.errors import InvalidInput
from espalier.models import hf
from espalier.models.folder import load_model
from espalier.models.hf import library
from tests.support.checkpoints import KINDS
from tests.support.importing import run

SIDS = {"A": ["<a_1>", "<b_10>"], "B": ["<a_10>", "<b_2>"], "C": ["<a_1>", "<b_2>"]}
ADDED = ["<a_10>", "<a_1>", "<b_10>", "<b_2>"]
PIECES = ["▁", ",", ".", ":", "x", "y", "▁,", "▁.", "▁x", "▁y"]
SPECIAL = {"llama": ["<unk>", "<s>", "</s>"], "t5": ["<pad>", "</s>", "<unk>"]}
TEMPLATE = "x {history}. y\ny:"


def save_sentencepiece(folder, family, *, listed=True, **config):
    """The files that a Python tokenizer of transformers 4 saves. Before 4.34, its tokens are not `listed`."""
    model, kinds, llama = ModelProto(), ModelProto.SentencePiece, family == "llama"
    for piece in SPECIAL[family]:
        model.pieces.add(piece=piece, type=kinds.UNKNOWN if piece == "<unk>" else kinds.CONTROL)
    for piece in PIECES:
        model.pieces.add(piece=piece, score=-1)
    for byte in range(256 * llama):
        model.pieces.add(piece=f"<0x{byte:02X}>", type=kinds.BYTE)
    model.trainer_spec.model_type = model.trainer_spec.BPE if llama else model.trainer_spec.UNIGRAM
    model.trainer_spec.byte_fallback = llama
    model.normalizer_spec.remove_extra_whitespaces = not llama
    folder.mkdir(exist_ok=True)
    (folder / ("tokenizer.model" if llama else "spiece.model")).write_bytes(model.SerializeToString())

    added = dict(enumerate(ADDED, len(model.pieces) + (0 if llama else 100)))  # After T5's sentinels.
    (folder / "added_tokens.json").write_text(json.dumps({token: id for id, token in added.items()}))
    if listed:
        config["added_tokens_decoder"] = {
            id: {"content": token, "special": id not in added, "normalized": id in added}
            for id, token in (dict(enumerate(SPECIAL[family])) | added).items()
        }
    config.setdefault("tokenizer_class", "LlamaTokenizer" if llama else "T5Tokenizer")
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def save_weights(folder, kind):
    config = KINDS[kind].config
    seq2seq = config.is_encoder_decoder
    family = transformers.AutoModelForSeq2SeqLM if seq2seq else transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    family.from_config(config).save_pretrained(folder)


def prompt_and_answer(here):
    """The tokens that are served for a history of the first two items, and for the third as an answer."""
    model = load_model(here / "model")
    return model.layout.prompt(model.sids[:2]), model.layout.answer(model.sids[2])


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sids.index.json").write_text(json.dumps(SIDS))
    (tmp_path / "prompt.txt").write_text(TEMPLATE)
    return tmp_path


# The IDs are what transformers gave for these folders: 4.57.6 where tokens are listed, and else 4.33.3.
SAVED_BY_VERSION_4 = [
    ("llama", {"legacy": True}, [1, 11, 3, 270, 271, 9, 3, 269, 272, 10, 12, 23, 8, 6]),
    ("llama", {"legacy": None}, [1, 11, 3, 270, 271, 9, 3, 269, 272, 10, 12, 23, 8, 6]),
    ("llama", {"legacy": False}, [1, 11, 3, 270, 271, 4, 3, 269, 272, 5, 12, 23, 8, 6]),
    (
        "llama",
        {"add_bos_token": False, "add_eos_token": True},
        [11, 3, 270, 271, 9, 3, 269, 272, 10, 12, 23, 8, 6, 2],
    ),
    ("llama", {"listed": False}, [1, 11, 270, 271, 9, 269, 272, 10, 12, 23, 8, 6]),
    ("t5", {"legacy": True}, [11, 114, 115, 9, 113, 116, 10, 12, 2, 8, 6, 1]),
    ("t5", {"legacy": False}, [11, 114, 115, 4, 113, 116, 5, 12, 2, 8, 6, 1]),
    ("t5", {"listed": False}, [11, 114, 115, 9, 113, 116, 10, 12, 2, 8, 6, 1]),
]


@pytest.mark.parametrize(("family", "config", "expected"), SAVED_BY_VERSION_4)
def test_a_sentencepiece_model_gives_the_ids_of_the_version_that_saved_it(here, family, config, expected):
    save_sentencepiece(here / "checkpoint", family, **config)
    save_weights(here / "checkpoint", family)
    run("--template", "prompt.txt", "--separator", ", ")
    assert prompt_and_answer(here) == (expected, [270, 272, 2] if family == "llama" else [114, 116, 1])


def test_the_sample_prompt_hides_no_space(here):
    save_sentencepiece(here / "checkpoint", "llama", clean_up_tokenization_spaces=True)
    save_weights(here / "checkpoint", "llama")
    output = run("--template", "prompt.txt", "--separator", ", ")
    assert repr("<s> x <a_1><b_10> , <a_10><b_2> . y\ny:") in output


def test_a_tokenizer_json_is_followed_and_not_rebuilt_from_its_vocabulary(tmp_path):
    vocabulary = {piece: id for id, piece in enumerate(SPECIAL["llama"] + PIECES)}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("▁", ","), ("▁", "x")]))
    steps = tokenizers.normalizers
    core.normalizer = steps.Sequence([steps.Prepend("▁"), steps.Replace(" ", "▁")])  # As Llama 2 has it.
    core.add_special_tokens(ADDED)
    core.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer", "legacy": true}')
    pieces = library.load_tokenizer(tmp_path).tokenize("x<a_1><b_2> x")
    assert pieces == ["▁x", "<a_1>", "<b_2>", "▁", "▁x"]


def test_a_tokenizer_that_cannot_be_read_is_refused_with_the_cause(tmp_path, monkeypatch):
    save_sentencepiece(tmp_path, "llama", tokenizer_class="GemmaTokenizer")
    with pytest.raises(InvalidInput, match=r"a GemmaTokenizer needs its tokenizer\.json"):
        library.load_tokenizer(tmp_path)

    (tmp_path / "tokenizer.model").write_text("version https://git-lfs")
    with pytest.raises(InvalidInput, match=r"tokenizer\.model is not a SentencePiece model"):
        library.load_tokenizer(tmp_path)

    monkeypatch.delattr(hf, "spiece")
    monkeypatch.delitem(sys.modules, "espalier.models.hf.spiece")
    monkeypatch.setitem(sys.modules, "sentencepiece", None)
    with pytest.raises(InvalidInput, match=r"tokenizer\.model needs sentencepiece: pip install"):
        library.load_tokenizer(tmp_path)


BEGIN, END = "<|sid_begin|>", "<|sid_end|>"
# Qwen3's own template leaves the user's message alone. OpenOneRec's also adds a switch to it.
QWEN = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}SWITCH{% endfor %}[assistant]"
    "{% if enable_thinking is false %}{{ '<think>\\n\\n</think>\\n\\n' }}{% endif %}"
)
SWITCH = "{% if loop.last %}{{ '/no_think' if enable_thinking is false else '/think' }}{% endif %}"
OPENONEREC = {
    "--sids": "pid2sid.parquet",
    "--template": "prompt.txt",
    "--chat-template": "switch.jinja2",
    "--system": "Help",
    "--token-format": "<s_{letter}_{code}>",
    "--sid-begin": BEGIN,
    "--sid-end": END,
    "--ending": "",
}


@pytest.fixture
def openonerec(here):
    """Its tokenizer."""
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({letter: id for id, letter in enumerate(letters)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    tokenizer = transformers.TokenizersBackend(
        tokenizer_object=core, eos_token="<|im_end|>", chat_template=QWEN.replace("SWITCH", "")
    )
    tokenizer.add_tokens([f"<s_{letter}_{code}>" for letter in "abc" for code in range(12)] + [BEGIN, END])
    tokenizer.save_pretrained(here / "checkpoint")
    save_weights(here / "checkpoint", "qwen3")
    (here / "switch.jinja2").write_text(QWEN.replace("SWITCH", SWITCH))
    codes = np.array([[0, 11, 2], [10, 1, 0], [3, 3, 3]])
    pq.write_table(pa.table({"pid": [901, 902, 903], "sid": list(codes)}), here / "pid2sid.parquet")
    return tokenizer


def run_openonerec(*more, without=()):
    return run(*(word for flag in OPENONEREC.items() if flag[0] not in without for word in flag), *more)


def test_the_documented_openonerec_command_gives_its_prompt(here, openonerec):
    assert "Warning" not in run_openonerec()
    history = f"{BEGIN}<s_a_0><s_b_11><s_c_2>{END}{BEGIN}<s_a_10><s_b_1><s_c_0>{END}"
    prompt = f"[system]Help[user]x {history}. y\ny:/no_think[assistant]<think>\n\n</think>\n\n{BEGIN}"
    assert prompt_and_answer(here) == (openonerec.encode(prompt), openonerec.encode("<s_a_3><s_b_3><s_c_3>"))
    assert load_model(here / "model").ids.to_pylist() == ["901", "902", "903"]


@pytest.mark.parametrize(
    ("without", "more", "remedy"),
    [
        (["--chat-template"], ["--chat"], "as --chat-template"),
        (["--chat-template", "--system"], [], "as --chat-template"),
        (["--template"], ["--template", "twice.txt"], "leave both out of --template"),
        (["--sid-begin"], [], f"--sid-begin '{BEGIN}'"),
        (["--sid-end"], [], f"--sid-end '{END}'"),
        (["--ending"], [], "--ending ''"),
    ],
)
def test_another_prompt_for_openonerec_is_pointed_out(here, openonerec, without, more, remedy):
    (here / "twice.txt").write_text("{history}/no_think")
    output = run_openonerec(*more, without=without)
    (warning,) = (line for line in output.splitlines() if line.startswith("Warning"))
    assert remedy in warning


def test_bare_codes_in_another_format_are_refused_with_the_one_that_fits(openonerec):
    with pytest.raises(InvalidInput, match=r"lacks the SID token '<a_0>'.* '<s_\{letter\}_\{code\}>'"):
        run_openonerec(without=["--token-format"])
