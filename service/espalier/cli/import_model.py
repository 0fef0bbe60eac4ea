"""`espalier import-model`: wrap a Hugging Face checkpoint in a model folder."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from espalier.cli.file_options import ITEM_FLAGS, file_flags
from espalier.errors import InvalidInput

if TYPE_CHECKING:
    from espalier.files import FileOptions
    from espalier.models.hf.importing import Imported

_PROMPT, _SCORES, _HEAD = "Prompt", "Scores", "Output head"


def _option(panel: str, text: str, **limits: Any) -> object:
    return typer.Option(help=text, rich_help_panel=panel, **limits)


@file_flags({name: ITEM_FLAGS[name] for name in ("id_column", "encoding")})
def command(
    checkpoint: Annotated[str, typer.Option(help="A checkpoint's folder, or its name on the hub.")],
    sids: Annotated[Path, typer.Option(help="An *.index.json, or a table of item IDs and their SIDs.")],
    out: Annotated[Path, typer.Option(help="The model folder to write.")],
    tokenizer: Annotated[str | None, typer.Option(help="The tokenizer, if not in the checkpoint.")] = None,
    device: Annotated[str, typer.Option(help="Where to time the heads: auto, cpu or cuda.")] = "auto",
    template: Annotated[Path | None, _option(_PROMPT, "A text file; {history} stands for the SIDs.")] = None,
    separator: Annotated[str, _option(_PROMPT, "Text between two SIDs.")] = "",
    history_length: Annotated[int, _option(_PROMPT, "The most items in a prompt.", min=1, max=1000)] = 20,
    sid_begin: Annotated[str, _option(_PROMPT, "Text before each SID, the answer's too.")] = "",
    sid_end: Annotated[str, _option(_PROMPT, "Text after each SID of the history.")] = "",
    ending: Annotated[str, _option(_PROMPT, "Text after the answer's SID, scored with it.")] = "{eos}",
    chat: Annotated[bool, _option(_PROMPT, "Send the template through the chat template.")] = False,
    chat_template: Annotated[
        Path | None, _option(_PROMPT, "A Jinja file to use in place of the tokenizer's. Implies --chat.")
    ] = None,
    system: Annotated[str, _option(_PROMPT, "The chat's system message.")] = "",
    token_format: Annotated[str, _option(_PROMPT, "The token of a bare number.")] = "<{letter}_{code}>",
    precision: Annotated[Literal["float32", "bfloat16"], _option(_SCORES, "Of the network.")] = "float32",
    normalize: Annotated[
        Literal["vocabulary", "sids"],
        _option(
            _SCORES, "The softmax's range. sids is faster, but CHANGES SCORES and can change their order."
        ),
    ] = "vocabulary",
    head: Annotated[
        Literal["auto", "dense", "cluster", "int8"], _option(_HEAD, "auto is the faster of dense and int8.")
    ] = "auto",
    epsilon: Annotated[float, _option(_HEAD, "The most that a token's score may be overstated.")] = 0.01,
    clusters: Annotated[int | None, _option(_HEAD, "By default 1.5% of the vocabulary.", min=1)] = None,
    kmeans: Annotated[Literal["euclidean", "spherical"], _option(_HEAD, "How to cluster.")] = "euclidean",
    calibration_states: Annotated[int, _option(_HEAD, "For the int8 head.", min=16, max=100_000)] = 5000,
    threads: Annotated[int, _option(_HEAD, "The server's --threads, for timing the heads.", min=1)] = 1,
    *,
    files: "FileOptions",
) -> None:
    """Wrap a Hugging Face checkpoint (T5, GPT-2, Llama, Mistral, Qwen2 or Qwen3) as a model."""
    from espalier.files import read_sids
    from espalier.folders import check_replaceable
    from espalier.models.folder import KIND
    from espalier.models.hf import library
    from espalier.models.hf.importing import HeadOptions, import_checkpoint
    from espalier.models.hf.model import Scoring
    from espalier.models.hf.prompts import PromptFormat
    from espalier.serving.devices import choose_device

    if not 0 < epsilon <= 1:
        raise InvalidInput("--epsilon must be above 0 and at most 1")
    check_replaceable(out, KIND)
    text = _read_template(template) if template else "{history}"
    chat = chat or chat_template is not None
    form = PromptFormat(
        text, separator, history_length, sid_begin, sid_end, ending, chat, system, token_format
    )
    sid_map = read_sids(sids, files)
    library.silence()
    imported = import_checkpoint(
        checkpoint,
        sid_map.ids,
        sid_map.codes,
        sid_map.spellings,
        form,
        Scoring(precision, normalize, epsilon),
        HeadOptions(head, clusters, kmeans == "spherical", calibration_states, threads),
        tokenizer=tokenizer,
        chat_template=_read_template(chat_template) if chat_template else None,
        device=choose_device(device),
        progress=lambda message: typer.echo(message, err=True),
    )
    imported.model.save(out)
    typer.echo("\n".join(_report(imported, out)))
    for warning in imported.warnings:
        typer.echo(f"Warning: {warning}.", err=True)


def _read_template(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InvalidInput(f"{path} is not UTF-8 text") from None


def _report(imported: "Imported", out: Path) -> list[str]:
    model, comparison = imported.model, imported.comparison
    lines = ["", f"A sample prompt:  {imported.prompt!r}", f"A sample answer:  {imported.answer!r}", ""]
    if imported.trials:
        row = "{:<9}{:>8}{:>13}{:>12}{:>11}{:>13}{:>13}  {}".format
        lines.append(
            row("Head", "ms", "Rows opened", "For top 10", "Fallbacks", "Log Z width", "Bound slack", "Radii")
        )
        for trial in imported.trials:
            shares = (f"{share:.1%}" for share in (trial.opened, trial.opened_for_top, trial.fallback_rate))
            slack = "-" if trial.slack is None else f"{trial.slack:.2f}"
            radii = "median {:.3g}, largest {:.3g}".format(*trial.radii) if trial.radii else "-"
            lines.append(
                row(trial.head.name, f"{trial.milliseconds:.2f}", *shares, f"{trial.width:.1e}", slack, radii)
            )
        lines.append("")
    lines.append(f"Wrote {out}: {len(model.sids):,} items, with the {model.head.name} head.")
    if model.scoring.normalize == "sids":
        lines.append(
            "The softmax covers SID and ending tokens alone, so these are NOT the checkpoint's own scores."
        )
    lines.append(
        f"{comparison.scores} scores agree with the library's forward pass: "
        f"the largest difference is {comparison.dense_gap:.1e} with the dense head."
    )
    if model.head.name != "dense":
        lines.append(
            f"With the {model.head.name} head it is {comparison.head_gap:.1e}, "
            f"and the declared tolerance is {comparison.tolerance:.1e}."
        )
    return lines
