from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from gramtorch.data.batches import group


def grouped(lengths, **limits):
    docs = [SimpleNamespace(index=i, length=n, reach=n, kind="") for i, n in enumerate(lengths)]
    return list(group(docs, regime=bool, **limits))


@given(
    st.lists(st.integers(1, 300), min_size=1, max_size=60),
    st.integers(1, 700),
    st.integers(1, 12),
    st.booleans(),
)
def test_every_document_is_in_one_batch_within_the_limits(lengths, tokens, most, packed):
    batches = grouped(lengths, tokens=tokens, most=most, packed=packed)
    assert sorted(doc.index for batch in batches for doc in batch) == list(range(len(lengths)))
    assert batches[0][0].length == max(lengths)
    for batch in batches:
        own = [doc.length for doc in batch]
        assert len(own) <= most
        assert len(own) == 1 or sum(own) <= tokens
        assert len(own) * max(own) <= (3 if packed else 1.25) * sum(own)


def test_packed_batches_mix_lengths_if_that_makes_them_fewer():
    batches = grouped([100] * 8 + [20] * 8, tokens=260, most=4, packed=True)
    assert [[doc.length for doc in batch] for batch in batches] == [[100, 100, 20, 20]] * 4
