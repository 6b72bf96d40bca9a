import html
import re
import shutil
import subprocess
from html.parser import HTMLParser

import pytest
import torch
from matplotlib.image import imread

import gramtorch
from tests.support.layers import error
from tests.support.models import with_lora
from tests.support.texts import byte_model, byte_tokenizer, chat

HOSTILE = '"></span><script>document.title="ran"</script><img src=x onerror=alert(1)>{{7*7}}'
TEXTS = ["Tides rise à 潮.", f"Tides {HOSTILE}", "Bread\x1b[2J\u202e rises.", "QQQQ ZZZZ", "9 8 7"]


class Page(HTMLParser):
    """The tags of a page, and each token's text and score, by document."""

    def __init__(self, text):
        super().__init__()
        self.tags, self.docs, self._inside = set(), [], False
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        attrs = dict(attrs)
        if attrs.get("class") == "entry":
            self.docs.append([])
        self._inside = tag == "span" and "title" in attrs and "class" not in attrs
        if self._inside:
            self.docs[-1].append(["", float(attrs["title"])])

    def handle_endtag(self, tag):
        self._inside = False

    def handle_data(self, data):
        if self._inside:
            self.docs[-1][-1][0] += data


@pytest.fixture(scope="module")
def subject():
    tokenizer, model = byte_tokenizer(), with_lora(byte_model())
    docs = [doc | {"id": HOSTILE} for doc in gramtorch.encode(tokenizer, TEXTS)]
    queries = gramtorch.encode(tokenizer, ["Tides rise.", "~~~"], eos=False)
    return model, docs, queries, tokenizer


@pytest.mark.parametrize(
    "options", [{"precond": "adam"}, {"score": "step", "cosine": True}], ids=str
)
def test_a_report_has_the_extremes_and_their_tokens(subject, options):
    model, docs, queries, _ = subject
    page, gram = (
        Page(gramtorch.explain(*subject, 2, **options).html),
        gramtorch.gram(model, docs, queries, **options),
    )
    expected = [
        (i, float(column[i]))
        for column in gram.T
        for sign in (1, -1)
        for i in (sign * column).topk(2).indices.tolist()
        if sign * column[i] > 0
    ]
    assert not page.tags & {"script", "img", "link"}
    assert min(score for _, score in expected) < 0
    for tokens, (i, score) in zip(page.docs, expected, strict=True):
        shown = TEXTS[i].replace("\x1b", r"\x1b").replace("\u202e", r"\u202e")
        assert "".join(word for word, _ in tokens) == f"<s>{shown}</s>"
        assert abs(sum(own for _, own in tokens) - score) < 0.01 * sum(
            abs(own) for _, own in tokens
        )


def test_a_report_shows_sources_by_default(subject):
    model, docs, queries, _ = subject
    found, report = gramtorch.trace(model, docs, queries, 2), gramtorch.explain(*subject, 2).html
    sums = [sum(own for _, own in doc) for doc in Page(report).docs]
    assert sums == pytest.approx(found.values[found.values > 0].tolist(), abs=2e-3)
    assert f"a probability of {found.probability[0]:.2g}. It has not learned" in report
    for section in report.split("<section>")[1:]:  # All its documents share one colour scale.
        shades = re.findall(
            r'<span title="(.+?)" style="background: rgba\(.+?, ([\d.]+)\)', section
        )
        values, alphas = torch.tensor([list(map(float, own)) for own in shades]).abs().T
        assert (alphas - 0.7 * values / values.max()).abs().max() < 0.01


def test_pooled_queries_share_one_list(subject):
    mean = gramtorch.gram(*subject[:3], score="trace").mean(1)
    (doc,) = Page(gramtorch.explain(*subject, 1, pooled=True).html).docs
    assert sum(own for _, own in doc) == pytest.approx(float(mean.max()), abs=2e-3)


def test_chats_are_shown_as_turns_with_their_system_prompt_once(subject):
    model, *_, tokenizer = subject
    system = [{"role": "system", "content": "Always be brief."}]
    rows = [{"messages": system + chat(text, "Yes.", "Sure?", text)} for text in TEXTS[:3]]
    query = gramtorch.encode(tokenizer, [{"messages": system + chat("Tides?", "Rise")}], eos=False)
    report = gramtorch.explain(model, gramtorch.encode(tokenizer, rows), query, tokenizer, 3).html
    text = html.unescape(re.sub("<[^>]*>", "", report))
    assert text.count("Always be brief.") == 1
    assert "[user]" not in text
    assert "</s>" not in text
    assert "".join(re.findall("<mark>(.)</mark>", report)) == "Rise"
    assert re.findall('class="role"[^>]*>([ua].*?)<', report)[:6] == ["user", "assistant"] * 3


@pytest.mark.parametrize("score", ["step", "trace"])
def test_an_index_gives_the_same_report(subject, tmp_path, score):
    model, docs, *rest = subject
    index = gramtorch.build_index(tmp_path, model, docs, project=16, score=score)
    reports = gramtorch.explain(model, index, *rest, 2), gramtorch.explain(*subject, 2, score=score)
    scores = (torch.tensor([v for doc in Page(r.html).docs for _, v in doc]) for r in reports)
    assert error(*scores) < 0.01


@pytest.mark.parametrize("count", [12, 90])
def test_a_heat_map_is_ordered_by_cluster(count):
    features = torch.randn(3, 50).repeat(count // 3, 1) + 0.3 * torch.randn(count, 50)
    names = [f"<topic {i % 3}>" for i in range(count)]
    for gram in features @ features.T, features @ features[:7].T:
        page = gramtorch.heat_map(gram, names).html
        topics = re.findall(r"<bdi>&lt;topic (\d)&gt;", page.partition('<th scope="col"')[0])
        assert len(topics) == count
        assert sum(a != b for a, b in zip(topics, topics[1:], strict=False)) == 2  # noqa: RUF007


def test_bad_input_and_existing_files(tmp_path):
    for gram, names in (
        (torch.ones(2, 2), "abc"),
        (torch.ones(3), None),
        (torch.ones(1, 9000), None),
        (torch.full((2, 2), torch.nan), None),
    ):
        with pytest.raises(ValueError, match="expected"):
            gramtorch.heat_map(gram, names)
    (tmp_path / "a.html").write_text("mine")
    with pytest.raises(FileExistsError):
        gramtorch.heat_map(torch.zeros(4, 4)).save(tmp_path / "a.html")
    assert (tmp_path / "a.html").read_text() == "mine"


def test_results_show_in_a_notebook(subject):
    report = gramtorch.heat_map(torch.eye(2), [HOSTILE, "b"])
    frame = report._repr_html_()
    assert Page(frame).tags == {"iframe"}
    assert html.unescape(re.search(r'(?s)<iframe sandbox .*srcdoc="(.*)"', frame)[1]) == report.html
    best = gramtorch.top_k(*subject[:3], 1)
    assert (
        f"<b>{int(best.indices[1, 0])}</b><br>{float(best.values[1, 0]):+.3g}" in best._repr_html_()
    )


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_in_a_browser(subject, tmp_path):
    gramtorch.explain(*subject, 5).save(file := tmp_path / "report.html")

    def browse(*flags):
        quiet = "--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking"
        own = f"--user-data-dir={tmp_path / 'profile'}", "--window-size=1100,1100"
        command = ["chromium", *quiet, *own, *flags, file.as_uri()]
        return subprocess.run(command, capture_output=True, text=True, timeout=120).stdout

    dom = browse("--dump-dom")
    assert "<title>gramkernels report</title>" in dom
    assert not Page(dom).tags & {"script", "img"}
    assert any(HOSTILE in "".join(word for word, _ in doc) for doc in Page(dom).docs)
    browse(f"--screenshot={tmp_path / 'page.png'}")
    red, _, blue = torch.from_numpy(imread(tmp_path / "page.png")).unbind(2)[:3]
    assert (red - blue > 0.3).sum() > 200 < (blue - red > 0.1).sum()
