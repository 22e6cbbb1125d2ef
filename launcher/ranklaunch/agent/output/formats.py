"""The trainers' formats, each respelt as the plain line `epoch: 1 step: 2/9 loss: 0.5 lr: 0.1`.

To add one, add a row to `_FORMATS`. `«name=1.5»` in the result is a metric whatever else the line holds.
Lines come with their white space squeezed, so no pattern backtracks far.
"""

import re
from collections.abc import Callable, Iterator

NUMBER = r"[-+]?(?:(?:\d+(?:\.\d*)?|\.\d+)(?:e[-+]?\d+)?|nan\b|inf(?:inity)?\b)"
HELD_OUT = r"(?:val|valid|validation|eval|evaluation|test)"
NAMED = re.compile(rf"«([^«=]+)=({NUMBER})»", re.I | re.A)
AT_THE_BAR = "«bar»"  # the line's step is that of the progress bar
KEYWORDS = ("loss", "step", "epoch", "accuracy", "result: {", "samples/s/p")  # every line of ours has one

_COUNT = r"\d{1,15}(?: ?/ ?\d{1,15})?"
_BAR = re.compile(r"\| ?(\d{1,15})/(\d{1,15}) \[")
_ITEM = re.compile(
    rf"""["']([\w/@.() -]{{1,300}})["'] ?: ?"""
    rf"""(?:(\{{)|((?:[\w.]{{1,20}}\(|["'])?)({NUMBER})(?=[,}})"']))?|\}}""",
    re.I | re.A,
)
_PREFIX = re.compile(rf"(?:({HELD_OUT})|train(?:ing)?)[_/]", re.I)
_SCORE = r"(?:top_?\d_?)?acc(?:uracy)?|top_?\d|auc|f1|map|m?iou|dice|precision|recall|psnr|ssim|[lwc]er"
_STEP_KEYS = {"global_step": "global_step", "current_steps": "global_step"}
_STEP_KEYS |= dict.fromkeys(("step", "iter", "iteration"), "step")
_ALIASES = {"learning_rate": "lr", "gradient_norm": "grad_norm", "global_norm": "grad_norm"}


def _items(text: str) -> Iterator[tuple[str, str, bool]]:
    """Of a dict or JSON: each key, its number if it has one, and whether that is a bare integer."""
    outer = ""
    for key, opens, wrapper, number in _ITEM.findall(text):
        if opens or not key:
            outer = f"{key}/" if _PREFIX.fullmatch(f"{key}/") else ""
        else:
            yield outer + key, number, number.isdigit() and not wrapper


def _dict(match: re.Match[str]) -> str:
    items = list(_items(match[0]))
    is_summary = any(key == "train_runtime" for key, _, _ in items)  # whose train_loss is the run's mean
    values, whole = {}, set()
    for key, number, is_whole in items:
        prefix = None if is_summary else _PREFIX.match(key)
        name = key[prefix.end() :] if prefix else key
        name = ("val/" if prefix and prefix[1] else "") + _ALIASES.get(name, name)
        if number:
            values[name] = number
        if is_whole:
            whole.add(name)
    numbers, total = len(values), values.pop("total_steps", None) or values.pop("max_steps", "")
    steps = [f"{word}: {values.pop(key)}/{total}" for key, word in _STEP_KEYS.items() if key in values]
    epoch = values.pop("epoch", None)
    # Options are dumped as dicts too, with a loss's name, its weight or a switch.
    has_loss = any(name in values and (steps or name not in whole) for name in ("loss", "val/loss"))
    is_record = steps and numbers == len(items) and any("loss" in name.lower() for name in values)
    if not (has_loss or is_record or is_summary or "val/runtime" in values):
        is_scores = values and all(re.fullmatch(_SCORE, name.removeprefix("val/"), re.I) for name in values)
        is_other = re.search("best|train", match.string[: match.start()], re.I)
        if not is_scores or is_other or any(key.startswith("train") for key, _, _ in items):
            return match[0]
        values = {f"val/{name.removeprefix('val/')}": number for name, number in values.items()}
    if "epoch" in whole:
        steps.append(f"epoch: {epoch}")
    elif not steps and (epoch or "val/runtime" in values):
        steps.append(AT_THE_BAR)
    return " ".join([*steps, *(f"«{name}={number}»" for name, number in values.items())])


def _scores(match: re.Match[str]) -> str:
    pairs = re.findall(rf"(?<![\w@.-])([\w@.-]+)'?: (?:[\w.]{{1,20}}\()?({NUMBER})", match["scores"], re.I)
    scores = (f"«val/{name}={number}»" for name, number in pairs if name not in ("time", "eval_cost"))
    return " ".join([match.groupdict().get("epoch", ""), *scores])


def _rounded_step(match: re.Match[str]) -> str:
    """tqdm keeps three digits of it. Its own count has all, where the two are the same thing."""
    step, bar = float(match[2]), _BAR.search(match.string)
    return f"{match[1]}{bar[1] if bar and float(f'{int(bar[1]):.3g}') == step else int(step)}"


def _megatron_pace(match: re.Match[str]) -> str:
    batch, ms = re.search(r"global batch size: (\d{1,15})", match.string), float(match[1])
    return f"«step_time_ms={ms}»" + (
        f" «samples_per_second={int(batch[1]) * 1e3 / ms}»" if batch and ms else ""
    )


# A word without which the row is skipped, what to look for, and what to put for its first match.
_FORMATS: list[tuple[str, str, str | Callable[[re.Match[str]], str]]] = [
    # Megatron and MindSpeed
    ("(ms)", r"elapsed time per iteration \(ms\): (\d{1,15}\.?\d{0,15})", _megatron_pace),
    ("tflop", r"throughput per GPU \(TFLOP/s/GPU\): ([\d.]+)", r"«tflops=\1»"),
    ("loss at", r"validation loss at iteration (\d+)[^|]{0,40}\|", r"global_step: \1 validation:"),
    ("lm loss", r"\| lm loss:", "| loss:"),
    ("lm loss", r"lm loss value: (\S{1,20}) \| lm loss PPL: (\S{1,20})", r"«val/loss=\1» «val/ppl=\2»"),
    ("loss scale", r"\| loss scale:", "| loss_scale:"),
    # MindFormers
    ("samples/s/p", r"\| ([\d.]+) samples/s/p", r"«ips=\1»"),
    # The MindSpore model zoo, Model.fit and MindCV
    ("outputs are", r"outputs are \(?(?:Tensor\(shape=\[1?\], dtype=\w+, value= ?)?", "loss: "),
    ("eval result", r"Eval result: epoch:? \d+, metrics: (?P<scores>\{.*)", _scores),
    (
        "epoch: ",
        rf"^(?P<epoch>epoch: \d+), (?P<scores>(?:{_SCORE}): [\d.]+(?:, eval_cost: ?[\d.]+)?)$",
        _scores,
    ),
    ("accuracy", r"\bValidation (?P<scores>Top_\d_Accuracy: .*)", _scores),
    # verl
    ("timing_s", r"timing_s/step:([\d.]+)", r"step time: \1 s"),
    # OpenMMLab, PaddleDetection, torchvision and MXNet
    ("(train)", r"\b(epoch|iter)\(train\)", r"\1"),
    ("[", rf"\b(epoch:? ?\[? ?{_COUNT}\]?) ?\[ ?(\d+ ?/ ?\d+)\]", r"\1 batch: \2"),
    ("][", r"^\[(\d+/\d+)\]\[(\d+/\d+)\]", r"epoch: \1 batch: \2"),
    ("batch [", r"\bbatch \[\d+-(\d+)\]", r"batch: \1"),
    # tqdm with a loss beside it, as in Lightning
    (
        "step",
        r"(\bglobal_step[:=] ?|(?<![\w/])step=)(\d{1,15}\.0+|\d(?:\.\d{1,15})?e\+0?\d)\b",
        _rounded_step,
    ),
    (
        "%|",
        r"^(?!.{0,40}(?:val|test))((?:epoch|train|step|iter)[^|]{0,60})"
        r"\|[^|]*\| ?([1-9]\d*/\d+) \[(?=.*loss)",
        r"\1 batch: \2 [",
    ),
    # Hugging Face, JSON and other dicts
    ("{", r"""\{ ?["'].*""", _dict),
    # A message such as "saved at step 900 with loss 0.2" may count its steps another way.
    (" loss ", r"\bsav(?:ed|ing)\b[^:=]{0,200}$", ""),
]
_ROWS = [(word, re.compile(pattern, re.I | re.A), plain) for word, pattern, plain in _FORMATS]


def respelt(line: str) -> str:
    lower = line.lower()
    for word, pattern, plain in _ROWS:
        if word in lower:
            line = pattern.sub(plain, line, count=1)
    return line
