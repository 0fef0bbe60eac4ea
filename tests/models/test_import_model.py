"""`espalier import-model` as a user runs it, and what it refuses."""

import json
import shutil

import pytest
import safetensors.torch
import torch
from typer.testing import CliRunner

from espalier.cli.main import build_app
from espalier.errors import Damaged, InvalidInput
from espalier.models.folder import load_model
from espalier.models.hf import batches
from tests.support.checkpoints import INSTRUCTION, Checkpoint
from tests.support.importing import run


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return Checkpoint("llama", tmp_path_factory.mktemp("llama"))


@pytest.fixture
def here(original, tmp_path, monkeypatch):
    """A working folder that holds `checkpoint` and `sids.index.json`."""
    shutil.copytree(original.path.parent, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def edit_json(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def test_auto_keeps_the_faster_of_dense_and_int8(here, original):
    (here / "prompt.txt").write_bytes(b"\xef\xbb\xbf" + INSTRUCTION.replace("\n", "\r\n").encode())
    output = run(
        "--template", "prompt.txt", "--separator", ", ", "--head", "auto", "--calibration-states", "64"
    )
    first, second = ("".join(original.sids[id]) for id in ("item-0", "item-1"))
    assert repr(f"<s>Bought: {first}, {second}. Next?\n") in output
    rows = {words[0]: words for line in output.splitlines() if (words := line.split())}
    times = {name: float(rows[name][1]) for name in ("dense", "int8")}
    assert "cluster" not in output.lower()
    assert "12 scores agree with the library's forward pass" in output
    shutil.rmtree("checkpoint")
    assert times[load_model(here / "model").head.name] == min(times.values())


def test_the_cluster_head_is_fitted_by_name(here):
    (row,) = (line for line in run("--head", "cluster").splitlines() if line.startswith("cluster"))
    assert "median" in row
    assert load_model(here / "model").head.name == "cluster"


def test_normalising_over_sids_says_that_scores_change(here):
    assert "NOT the checkpoint's own scores" in run("--normalize", "sids", "--head", "auto")


def test_it_is_evaluated_only_on_events_that_the_user_vouches_for(here):
    run()
    (here / "events.csv").write_text("user,item\nu,item-0\nu,item-1\nu,item-2\n")
    arguments = ["eval", "--model", "model", "--events", "events.csv", "--json"]
    app = build_app(arguments)
    with pytest.raises(InvalidInput, match="pass --unseen if that left out each user's last event"):
        CliRunner().invoke(app, arguments, catch_exceptions=False)
    result = json.loads(CliRunner().invoke(app, [*arguments, "--unseen"], catch_exceptions=False).stdout)
    assert (result["events"], result["copy"]) == (1, False)
    assert "--unseen could not be checked" in result["warnings"][0]


def test_a_table_of_bare_codes_gives_the_same_model(here, original):
    run()
    rows = [",".join([id, *(token[3:-1] for token in sid)]) for id, sid in original.sids.items()]
    (here / "sids.csv").write_text("\n".join(["item_id,code_1,code_2,code_3,code_4", *rows]))
    run("--sids", "sids.csv", "--out", "other")
    assert (here / "other/manifest.json").read_text() == (here / "model/manifest.json").read_text()


def test_shards_in_half_precision_and_a_tokenizer_kept_apart(here, original):
    type(original.network).from_pretrained("checkpoint", dtype=torch.bfloat16).save_pretrained(
        "shards", max_shard_size="100KB"
    )
    run("--checkpoint", "shards", "--tokenizer", "checkpoint", "--precision", "bfloat16")
    shards = sorted((here / "shards").glob("*.safetensors"))
    assert len(shards) > 1
    assert all(shard.read_bytes() == (here / "model" / shard.name).read_bytes() for shard in shards)
    assert load_model(here / "model").scoring.precision == "bfloat16"


def test_code_in_a_checkpoint_never_runs(here):
    (here / "checkpoint/custom.py").write_text(f"open({str(here / 'ran')!r}, 'w')")
    classes = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    edit_json(here / "checkpoint/config.json", auto_map=classes)
    edit_json(here / "checkpoint/tokenizer_config.json", auto_map={"AutoTokenizer": ["custom.Words", None]})
    run()
    assert not (here / "ran").exists()


def only_pickles(here):
    weights = here / "checkpoint/model.safetensors"
    torch.save(safetensors.torch.load_file(weights), here / "checkpoint/pytorch_model.bin")
    weights.unlink()


def only_an_adapter(here):
    """As LETTER saves one: beside the base model's config."""
    (here / "checkpoint/model.safetensors").rename(here / "checkpoint/adapter_model.safetensors")


def pickled_shards(here):
    only_pickles(here)
    index = {"weight_map": {"lm_head.weight": "pytorch_model.bin"}}
    (here / "checkpoint/model.safetensors.index.json").write_text(json.dumps(index))


def edit_weights(here, change):
    weights = safetensors.torch.load((here / "checkpoint/model.safetensors").read_bytes())
    change(weights)
    safetensors.torch.save_file(weights, here / "checkpoint/model.safetensors")


def unknown_token(here):
    edit_json(here / "sids.index.json", extra=["<a_0>", "<b_99>", "<c_0>", "<d_0>"])


def config_with(**fields):
    return lambda here: edit_json(here / "checkpoint/config.json", **fields)


def file_with(name, content):
    return lambda here: (here / name).write_bytes(content)


@pytest.mark.parametrize(
    ("damage", "flags", "message"),
    [
        (unknown_token, [], "lacks the SID token '<b_99>'"),
        (only_pickles, [], "Pickled weights are never read"),
        (pickled_shards, [], "'pytorch_model.bin', which is not a safetensors file"),
        (
            lambda here: edit_weights(here, lambda w: w.pop("lm_head.weight")),
            [],
            "no weights for lm_head.weight",
        ),
        (
            lambda here: edit_weights(here, lambda w: w["model.norm.weight"].fill_(torch.nan)),
            [],
            "not finite",
        ),
        (lambda here: [path.unlink() for path in here.glob("checkpoint/token*")], [], "has no tokenizer"),
        (lambda here: (here / "checkpoint/tokenizer.json").unlink(), [], "has no tokenizer"),
        (only_an_adapter, [], "holds an adapter. Merge it"),
        (lambda here: (here / "checkpoint/chat_template.jinja").unlink(), ["--chat"], "has a chat template"),
        (
            file_with("checkpoint/chat_template.jinja", b"{{ raise_exception('No') }}"),
            ["--chat"],
            "failed: No",
        ),
        (
            file_with("checkpoint/model.safetensors", b"version https://git-lfs"),
            [],
            "cannot load the weights",
        ),
        (file_with("checkpoint/config.json", b"{"), [], "cannot read checkpoint/config.json"),
        (config_with(model_type="mamba"), [], "model type 'mamba'; supported are"),
        (config_with(vocab_size=270), [], "only 270 embeddings"),
        (config_with(intermediate_size=50), [], "no weights for model.layers.0.mlp"),
        (file_with("t.txt", b"Next?"), ["--template", "t.txt"], "{history} once, not 0 times"),
        (file_with("t.txt", b"\xe9 {history}"), ["--template", "t.txt"], "t.txt is not UTF-8"),
        (None, ["--history-length", "100"], "reads at most 256; lower --history-length"),
        (None, ["--checkpoint", "checkpoint/config.json"], "is a file"),
        (None, ["--checkpoint", "./no/such/folder"], "is not a folder"),
        (None, ["--epsilon", "nan"], "--epsilon must be"),
        (None, ["--normalize", "sids", "--head", "int8"], "no rows to bound"),
        (None, ["--out", "checkpoint"], "choose another path"),
    ],
)
def test_it_refuses_in_one_line_and_writes_nothing(here, damage, flags, message):
    if damage:
        damage(here)
    with pytest.raises(InvalidInput) as refusal:
        run(*flags)
    assert message in str(refusal.value)
    assert "\n" not in str(refusal.value)
    assert not (here / "model").exists()


def test_the_comparison_catches_wrong_attention(here, monkeypatch):
    attend = batches.attend_to_both

    def blind_to_paths(*args):
        *others, paths = args
        return attend(*others, paths._replace(bias=paths.bias - float("inf")))

    monkeypatch.setattr(batches, "attend_to_both", blind_to_paths)
    with pytest.raises(InvalidInput, match="scores differ from the library's"):
        run()


def test_a_changed_model_folder_is_refused(here):
    run()
    edit_weights(here, lambda weights: weights["lm_head.weight"].mul_(2))
    shutil.copy("checkpoint/model.safetensors", "model")
    with pytest.raises(Damaged, match="checksum"):
        load_model(here / "model")
