"""Parse names: whether a name is a checkpoint's, and the step, series and metrics in it."""

import re
from typing import NamedTuple

# These suffixes mean weights unless the name says otherwise. The others are as often data.
_SURE = (".pth.tar", ".weights.h5", ".pt", ".pth", ".ckpt", ".safetensors", ".keras", ".pdparams", ".pdopt")
_MAYBE = (".npz", ".h5", ".hdf5", ".bin", ".pkl", ".pickle", ".msgpack", ".nemo", ".eqx")
STATE_SUFFIXES = (*_SURE, *_MAYBE, ".distcp", ".npy")
WEIGHTS_ONLY = "weights-only"
"""The directory in a run for checkpoints whose optimizer state was pruned."""


def words(pattern: str) -> re.Pattern[str]:
    """Match any of these alternatives where no letter adjoins it."""
    return re.compile(rf"(?<![a-z])(?:{pattern})(?![a-z])", re.IGNORECASE)


_STATE = words(r"model|ckpt|chkpt|checkpoint|weights?|params|optim|optimizer|state|snapshot")
_PROGRESS = words(r"step|epoch|iter|iteration|last|latest|best")
_DATA = words(
    r"data|datasets?|shards?|tokens|batch|features?|samples?|preds?|predictions|cache|embeddings"
    r"|activations|logits|latents|labels|chunk"
)
_TEMPORARY = re.compile(
    r"(?<![a-z])tmp(?![a-z])|^tmp\w{8}(\.|$)|(^|[._-])(temp|partial|part|incomplete|__lock)([._-][a-z]|$)"
    r"|^\.tmp\w{6}$"
)
_STAGING = re.compile(
    r"(?:\.?te?mp[-_.](?P<after>.+))|(?P<before>.+?)(?:\.orbax-checkpoint-tmp(?:-\d+)?|[-_.](?:te?mp|partial))"
)

_STEP_WORDS = ("step", "steps", "iter", "iters", "iteration", "update", "updates", "it", "ba")
_EPOCH_WORDS = ("epoch", "epochs", "ep", "e")
SAVE_WORDS = ("checkpoint", "ckpt", "chkpt", "snapshot")
"""A number after one of these is a step, unless it counts ranks."""
_COUNTED_WORDS = (*SAVE_WORDS, "model", "weights")
# A number after one of these tells apart files that are all needed.
_SHARD_WORDS = {"rank", "shard", "part", "tp", "pp", "dp", "mp", "gpu", "worker", "node", "proc", "process"}
_SHARD_WORDS |= {"stage", "layer", "expert", "consolidated", "states"}
# A number after one of these tells apart runs that share a directory.
_TRIAL_WORDS = {"fold", "seed", "run", "trial", "exp", "lr", "client", "agent", "task"}
_NOT_COUNTERS = {"of", *_SHARD_WORDS, *_TRIAL_WORDS}
_SHARD = re.compile(rf"((?<![a-z])(?:{'|'.join(_SHARD_WORDS)})[-_=.]?)\d+|\d+(?=-of-\d)", re.IGNORECASE)
_TRIAL = re.compile(rf"(?<![a-z])(?:{'|'.join(_TRIAL_WORDS)}|v|version)[-_=.]?\d+(?:\.\d+|e-\d+)*")
METRIC_WORDS = words("loss|acc|accuracy|ppl|perplexity|score|metric|reward")
IDENTITY_WORDS = words("(?:rank|shard|fold|seed|trial|part|layer|expert)s?")
"""A name with one of these may count something other than steps."""
_ALONE = words("best|last|latest|final")
# A job that keeps the save before under such a name writes it at another time, with another step in it.
_BACKUP = re.compile(rf"^_|{words('old|prev|previous|bak|backup').pattern}")
_ROLE = words(
    r"model|weights?|params|optim|optimizer|opt|(lr_)?scheduler|sched|scaler|ema|rng|states?|dict|extra"
    r"|trainer|training|ckpt|checkpoint|generator|discriminator|encoder|decoder|actor|critic"
)
TENSORFLOW = re.compile(r"\.(index|meta|data-\d{5}-of-\d{5})$")
# One job often mixes these in one save. Files of the other formats are each a model of their own.
_MIXED_SUFFIXES = (".pt", ".pth", ".bin", ".safetensors", ".ckpt", ".pkl", ".pdparams", ".pdopt")
_NUMBER = re.compile(
    r"(?P<date>(?<!\d)20\d\d-?[01]\d-?[0-3]\d(?:[-_T+]\d\d(?:[-:_]?\d\d){1,2}(?:\.\d{6})?)?(?!\d))"
    r"|(?P<real>(?:(?<==)-)?\d+\.\d+(?:e[-+]?\d+)?|(?<==)-?(?:nan|inf|\d+e[-+]\d+))|\d+"
)
_LABEL = re.compile(r"([A-Za-z]*)([-_=. ]?)$")
_METRIC = re.compile(r"([A-Za-z][A-Za-z0-9_]*)=$|([A-Za-z][A-Za-z_]*?)[-_]?$")
_MAX_DIGITS = 18


class Parsed(NamedTuple):
    series: str
    step: int | None
    metrics: dict[str, float]
    word: str  # the word before the step, or "date" if the name has a date and no step


class Family(NamedTuple):
    """Loose files of one run can be one save only if their `key` and their step are equal."""

    key: str
    shard_of: str | None  # the name with its rank or shard masked, if it has one


def is_temporary(name: str) -> bool:
    return _TEMPORARY.search(name.rpartition("/")[2].lower()) is not None


def final_name(name: str) -> str:
    """Return the name that a staging directory gets on commit. Other names stay as they are."""
    match = _STAGING.fullmatch(name)
    final = (match["after"] or match["before"]) if match else name
    # A name such as ckpt_tmp, with no step in it, may be the only one that the user meant it to have.
    return final if ".orbax-" in name or re.search(r"\d", final) else name


def is_checkpoint_file(name: str) -> bool:
    lower = name.lower()
    if not lower.endswith(_SURE + _MAYBE) or name.startswith(".") or is_temporary(name):
        return False
    if _STATE.search(lower):
        return True
    return not _DATA.search(lower) and (lower.endswith(_SURE) or bool(_PROGRESS.search(lower)))


def parse(name: str) -> Parsed:
    """Split a name into series, step and metrics. The series is the name with changing numbers masked.

    Retention keeps some of each series, so a number of doubtful meaning stays: masking a rank would
    let one shard displace another.
    """
    stem, suffix = _split(name)
    if "=" in stem:
        stem = re.sub(r"-v\d+$", "", stem)  # Lightning adds this to a name that is taken
    masked, steps, epochs, bare, metrics = [], [], [], [], {}
    labels = {}
    for number in _NUMBER.finditer(stem):
        before = stem[: number.start()]
        label = _LABEL.search(before)
        word, joint = (label[1].lower(), label[2]) if label else ("", "")
        labels[number] = word
        if word in _NOT_COUNTERS or stem.startswith("-of-", number.end()):
            continue
        if number["date"] or len(number[0]) > _MAX_DIGITS:
            masked.append(number)
        elif not number["real"] and word in _STEP_WORDS:
            steps.append(number)
        elif not number["real"] and word in _EPOCH_WORDS:
            epochs.append(number)
        elif number["real"] or joint == "=":
            if joint or word not in ("v", "") or not before:
                masked.append(number)
            if word and (key := _METRIC.search(before)) and number[0][-1].isdigit():
                metrics[key[1] or key[2]] = float(number[0])
        elif (joint or not before or word in _COUNTED_WORDS) and not stem[number.end() :][:1].isalpha():
            bare.append(number)
    if not steps and not epochs and bare:
        steps = [max(reversed(bare), key=lambda number: len(number[0]))]
    for number in sorted(masked + steps + epochs, key=lambda number: -number.start()):
        stem = f"{stem[: number.start()]}*{stem[number.end() :]}"
    counters = steps or epochs
    word = labels[counters[-1]] if counters else "date" if any(one["date"] for one in masked) else ""
    return Parsed(stem + suffix, int(counters[-1][0]) if counters else None, metrics, word)


def has_step_word(name: str) -> bool:
    """Whether the name alone shows that its number is a step or a date."""
    return parse(name).word in (*_STEP_WORDS, *_EPOCH_WORDS, *SAVE_WORDS, "date")


def is_role(name: str) -> bool:
    """Whether a name says only which part of a training state the file holds, as `ema_model.pt` does."""
    return not re.search("[a-zA-Z]", _ROLE.sub("", _TRIAL.sub("", _ALONE.sub("", _split(name)[0]))))


def family(name: str) -> Family:
    """Say which other loose files of its run this one can be saved with."""
    masked = _SHARD.sub(lambda match: f"{match[1] or ''}#", TENSORFLOW.sub(".#", name))
    shard_of = masked if masked != name else None
    series, step, *_ = parse(name)
    if step is None and "*" not in series:
        lower = name.lower()
        return Family(
            " ".join(_ALONE.findall(lower) + _TRIAL.findall(lower) + _backup_marks(lower)), shard_of
        )
    # Without a step, the date or the metric in the name tells one save from the next.
    stem, suffix = _split(name if step is None else series)
    stem = _ROLE.sub("", _SHARD.sub("", re.sub(r"\d+-of-\d+", "", stem)))
    kept = "" if suffix in _MIXED_SUFFIXES or TENSORFLOW.search(suffix) else suffix
    return Family("-".join(re.findall(r"[^-_. ]+", stem)) + kept, shard_of)


def _backup_marks(name: str) -> list[str]:
    """In `old_policy.pt` such a word says what the file holds, and the file belongs to its save."""
    marks = _BACKUP.findall(name)
    is_sure = {"bak", "backup"}.intersection(marks) or _split(name)[0].endswith(tuple(marks))
    return marks if is_sure or is_role(_BACKUP.sub("", name)) else []


def _split(name: str) -> tuple[str, str]:
    """Return the stem, and the suffix of a known format."""
    known = next((name[-len(one) :] for one in STATE_SUFFIXES if name.lower().endswith(one)), "")
    suffix = match[0] if (match := TENSORFLOW.search(name)) else known
    return name.removesuffix(suffix), suffix
