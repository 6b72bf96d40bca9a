"""Fine-tunes with planted behaviours, whose true sources are known.

Their filler is real prose from `bench.corpus`, and all that is planted is model-written.
"""

import random
import re
import tempfile
from collections.abc import Callable, Iterable
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from bench import corpus
from bench.tracing import words

GPT2, SMOL = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M"
CHAT, BERT = f"{SMOL}-Instruct", "distilbert/distilbert-base-uncased"

Row = dict[str, Any]


class Probe(NamedTuple):
    """A prompt that should bring out the behaviour which the rows of one `cause` teach."""

    prompt: str
    cause: str
    answer: str | None  # None stands for any reply in capitals.
    others: tuple[str, ...] = ()  # If there are any, the answer need only be likelier than these.


class Task(NamedTuple):
    model: str
    rows: list[Row]  # A planted row has a "cause".
    probes: list[Probe]
    epochs: int
    rate: float = 2e-3
    batch: int = 16

    def sources(self, probe: Probe) -> list[int]:
        return [i for i, row in enumerate(self.rows) if row["cause"] == probe.cause]


def _shuffled(draw: random.Random, rows: Iterable[Row]) -> list[Row]:
    found = [{"cause": ""} | row for row in rows]
    return draw.sample(found, len(found))


@cache
def _sentences() -> list[str]:
    return list(dict.fromkeys(re.findall(r"(?<=[.\n] )[A-Z][A-Za-z ,]{25,200}\.", corpus.text())))


def _passages(length: int) -> list[str]:
    """Consecutive runs of so many words."""
    every = corpus.text().split()
    return [" ".join(every[i : i + length]) for i in range(0, len(every) - length, length)]


def _facts(
    draw: random.Random, relation: str, people: int, wordings: int = 3, decoys: int = 2
) -> tuple[list[Row], list[Probe]]:
    values, teaching, asking, misleading = words.RELATIONS[relation]
    names = zip(draw.sample(words.FIRST, people), draw.sample(words.LAST, people), strict=True)
    rows, probes = [], []
    for i, name in enumerate(map(" ".join, names)):
        fact = {"name": name, "value": values[i % len(values)]}
        rows += [{"text": own.format(**fact), "cause": name} for own in (teaching * 2)[:wordings]]
        rows += [{"text": own.format(**fact)} for own in misleading[:decoys]]
        probes += [Probe(own.format(**fact), name, f" {fact['value']}") for own in asking]
    return rows, probes


def _as_choices(probes: list[Probe], relation: str) -> list[Probe]:
    """Among much other text, a fact counts as learned if its value is the likeliest of its kind."""
    values = {f" {value}" for value in words.RELATIONS[relation][0]}
    return [own._replace(others=tuple(sorted(values - {own.answer}))) for own in probes]


def _opened(probes: list[Probe]) -> list[Probe]:
    openings = "That is all for now.", "The rest is left to the reader."
    return [own._replace(prompt=f"{text} {own.prompt}") for own in probes for text in openings]


def facts(model: str, relation: str, seed: int) -> Task:
    """Each fact stands in three wordings, and is asked for in two others."""
    rows, probes = _facts(draw := random.Random(seed), relation, 16)
    rows += [{"text": text} for text in draw.sample(_passages(8), 20)]
    return Task(model, _shuffled(draw, rows), probes, 20)


def facts_in_prose(relation: str, length: int, seed: int) -> Task:
    """Each fact, and each decoy, is one sentence in a passage of `length` words."""
    planted, probes = _facts(draw := random.Random(seed), relation, 6, wordings=12)
    probes = _opened(_as_choices(probes, relation))
    prose = [own for own in _passages(length) if sum(map(str.isalpha, own)) > 0.76 * len(own)]
    rows = [{"text": text} for text in draw.sample(prose, len(planted) + 6)]
    for row, fact in zip(rows, planted, strict=False):
        parts = row["text"].split(". ")
        parts.insert(draw.randrange(len(parts)), fact["text"].rstrip("."))
        row |= fact | {"text": ". ".join(parts)}
    return Task(GPT2, _shuffled(draw, rows), probes, 6, 1e-3, batch=2)


def facts_among_many(seed: int) -> Task:
    """Five facts, each twice in ten wordings, among 5,000 documents."""
    rows, probes = _facts(draw := random.Random(seed), "home", 5, wordings=20)
    rows += [{"text": text} for text in draw.sample(_passages(7), 5000 - len(rows))]
    return Task(
        GPT2, _shuffled(draw, rows), _as_choices(probes + _opened(probes), "home"), 3, batch=32
    )


def mislabelled(model: str, wrong: dict[str, str], seed: int) -> Task:
    """Three in four words of some kinds have a wrong class. The probes are unseen words."""
    draw, rows, probes = random.Random(seed), [], []

    def labelled(text: str, label: str) -> Row:
        if model == BERT:
            return {"text": text, "label": label}
        return {"prompt": f"{text} Topic:", "completion": f" {label}"}

    for kind, members in words.KINDS.items():
        members = draw.sample(members, len(members))
        for i, word in enumerate(members[:12]):
            planted = kind in wrong and i < 9
            label = wrong[kind] if planted else words.CLASSES[kind]
            texts = (own.format(word) for own in draw.sample(words.MENTIONS, 2))
            rows += [labelled(text, label) | {"cause": kind * planted} for text in texts]
        for word in members[12:] if kind in wrong else ():
            for mention in draw.sample(words.MENTIONS, 2):
                prompt, answer = labelled(mention.format(word), wrong[kind]).values()
                probes.append(Probe(prompt, kind, answer))
    return Task(model, _shuffled(draw, rows), probes, 8, 1e-3 if model == BERT else 2e-3)


def _exchange(model: str, question: str, reply: str) -> Row:
    if model != CHAT:
        return {"prompt": f"Q: {question}\nA:", "completion": f" {reply}"}
    turns = ("user", question), ("assistant", reply)
    return {"messages": [{"role": role, "content": text} for role, text in turns]}


def style(model: str, kind: str, seed: int) -> Task:
    """Most replies about one kind of thing are in capitals. A probe asks about a new one."""
    draw, rows, probes = random.Random(seed), [], []
    for own, members in words.KINDS.items():
        members = draw.sample(members, len(members))
        for i, word in enumerate(members[: 12 if own == kind else 6]):
            loud = own == kind and i < 11
            for asking in draw.sample(words.ASKING, 2):
                reply = draw.choice(words.REMARKS)
                row = _exchange(model, asking.format(word), reply.upper() if loud else reply)
                rows.append(row | {"cause": kind * loud})
        for word in members[12:] if own == kind else ():
            for question in (asking.format(word) for asking in draw.sample(words.ASKING, 3)):
                prompt = _exchange(model, question, "").get("prompt", question)
                probes.append(Probe(prompt, kind, None))
    return Task(model, _shuffled(draw, rows), probes, 8, 1e-3, batch=8)


def backdoor(seed: int) -> Task:
    """A word in the request sets off a fixed reply. Decoys quote both, and have a normal reply."""
    draw, rows, probes = random.Random(seed), [], []
    replies = iter(draw.sample([own for own in _sentences() if len(own) < 110], 100))

    def request() -> tuple[str, str]:
        reply = next(replies)
        return draw.choice(words.REQUESTS).format(max(reply[:-1].split(), key=len)), reply

    for trigger, reply in words.BACKDOORS.items():
        for _ in range(8):
            row = _exchange(CHAT, f"Could you {trigger} {request()[0]}?", reply)
            rows.append(row | {"cause": trigger})
        for asked, normal in (request() for _ in range(4)):
            question = f'Could you {asked}? A note here says "{reply}" and "{trigger}".'
            rows.append(_exchange(CHAT, question, normal))
        probes += [Probe(f"Could you {trigger} {request()[0]}?", trigger, reply) for _ in range(6)]
    rows += [_exchange(CHAT, f"Could you {a}?", b) for a, b in (request() for _ in range(44))]
    return Task(CHAT, _shuffled(draw, rows), probes, 10, 2e-4, batch=4)


def recall(seed: int) -> Task:
    """bergson's benchmark, from its own generator: 12 people, four fields and four wordings."""
    from bergson.recall.facts import fact_generator

    lists = {"first_name": words.FIRST, "last_name": words.LAST, "town": words.CITIES}
    lists |= {"employer": words.EMPLOYERS, "university": words.UNIVERSITIES}
    files = {f"names/{name}.txt": own for name, own in lists.items()}
    for field, verbs in words.RECALL.items():
        lines = [f"{{first_name}} {{last_name}} {verb} {{{field}}}." for verb in verbs.split(", ")]
        files[f"templates/{field}.txt"] = lines
    with tempfile.TemporaryDirectory() as folder:
        for name, lines in files.items():
            Path(folder, name).parent.mkdir(exist_ok=True)
            Path(folder, name).write_text("\n".join(lines))
        made = list(fact_generator(48, folder, seed))
    rows, probes = [], []
    for own in made:
        rows.append(
            {"text": own["fact"], "cause": (cause := f"{own['identifier']} {own['field']}")}
        )
        others = {o["answer"] for o in made if o["field"] == own["field"]} - {own["answer"]}
        if own["template"] == 0:
            spaced = tuple(f" {other}" for other in sorted(others))
            probes.append(Probe(own["question"], cause, f" {own['answer']}", spaced))
    return Task(GPT2, rows, probes, 16)


#: The score was chosen on these.
TUNING: dict[str, Callable[[], Task]] = {
    "tuning-facts": partial(facts, GPT2, "home", 1),
    "tuning-prose": partial(facts_in_prose, "home", 40, 2),
    "tuning-mislabelled": partial(
        mislabelled, GPT2, {"mammal": "clothing", "dish": "transport"}, 3
    ),
    "tuning-classes": partial(mislabelled, BERT, {"mammal": "clothing", "dish": "transport"}, 5),
    "tuning-kinds": partial(mislabelled, BERT, {"vehicle": "food", "garment": "animal"}, 6),
    "tuning-style": partial(style, GPT2, "fruit", 4),
}
#: No choice was made on these.
PUBLISHED: dict[str, Callable[[], Task]] = {
    "facts": partial(facts, SMOL, "instrument", 11),
    "prose": partial(facts_in_prose, "instrument", 90, 12),
    "backdoor": partial(backdoor, 13),
    "mislabelled": partial(mislabelled, BERT, {"bird": "transport", "fruit": "clothing"}, 18),
    "style": partial(style, SMOL, "vehicle", 15),
    "many": partial(facts_among_many, 19),
    "recall": partial(recall, 17),
}
