"""The shortcut for lines of one shape gives the columns that the general way gives."""

from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cortex.jobs.outputs import chunks
from cortex.jobs.outputs.uniform import split_uniform
from cortex.jobs.outputs.values import as_text
from cortex.jobs.state.records import JobOptions
from cortex.jobs.state.results import error_line, result_line
from cortex.lib.tensor.json_codec import RawJson, write_json

NUMBERS = st.integers() | st.floats() | st.sampled_from(["1.50", "1E5", "1e999"]).map(RawJson)
TEXT = st.text('a,]}"\n', max_size=2)
# Each of these is a strategy for values of one shape, more or less.
SHAPES = st.recursive(
    st.sampled_from([NUMBERS, TEXT, st.booleans(), st.none(), st.lists(NUMBERS, max_size=2)]),
    lambda inner: (
        st.lists(inner, max_size=2).map(lambda items: st.tuples(*items))
        | st.dictionaries(st.sampled_from(["row", "error", '(."']), inner).map(
            st.fixed_dictionaries
        )
    ),
    max_leaves=4,
)


def columns_of(data, typed):
    parts = SimpleNamespace(read=lambda _: data)
    job = SimpleNamespace(options=JobOptions(keep=("id",)), parts=parts)
    (chunk,) = chunks.ResultReader(job, 1, typed=typed).chunks()
    cells = [
        (key, as_text(column), typed and [type(x) is str for x in column])
        for key, column in chunk.columns.items()
    ]
    return as_text(chunk.rows), cells, chunk.errors


@settings(max_examples=150)
@given(st.data(), SHAPES, SHAPES, st.booleans())
def test_shortcut_changes_nothing(data, kept, result, typed):
    lines = []
    for row, fails in enumerate(data.draw(st.lists(st.booleans(), min_size=1, max_size=3))):
        members = b',"id":' + write_json(data.draw(kept))
        if fails:
            lines.append(error_line(row, members, data.draw(TEXT)))
        else:
            lines.append(result_line(row, members, write_json(data.draw(result))))
    quick = columns_of(b"".join(lines), typed)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(chunks, "split_uniform", lambda *_, **__: None)
        assert quick == columns_of(b"".join(lines), typed)


def test_models_results_take_the_shortcut_despite_a_failed_row():
    lines = [
        b'{"row":0,"id":"007","error":"column \\"x\\": no"}',
        b'{"row":1,"id":"008","result":{"label":"a","p":[0.25,0.75]}}',
    ]
    rows, columns, errors = split_uniform(lines, ("id",), typed=True)
    assert (rows, errors) == ([0, 1], ['column "x": no', None])
    assert columns == {"id": ["007", "008"], ("label",): [None, "a"], ("p",): [None, [0.25, 0.75]]}
    assert split_uniform(lines, ("id",), typed=False)[1]["p", "1"] == [None, "0.75"]
