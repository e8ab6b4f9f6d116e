"""Holds our special tokens and length limit to those of the `tokenizers` library."""

from hypothesis import given
from hypothesis import strategies as st

from cortex.lib.client.files import ModelFiles
from cortex.lib.client.huggingface.repository import Repository
from cortex.lib.client.huggingface.tokenizer import TextTokenizer, Truncation
from tests.support import hub, models

WORDS = st.sampled_from(["a", "bc", "def", "猫", "Ä", "😀", "[SEP]"])
TEXTS = st.lists(WORDS, max_size=20).map(" ".join) | st.text(max_size=20)


@given(TEXTS, st.none() | TEXTS, st.integers(6, 30), st.sampled_from(["left", "right"]))
def test_tokens_are_the_librarys(tmp_path, first, second, limit, side):
    models.write_files(tmp_path, {"config.json": f'{{"max_position_embeddings": {limit}}}'})
    repository = Repository(ModelFiles(("config.json",), tmp_path, "", ""))
    ours = TextTokenizer(repository, hub.tokenizer(), has_token_types=True)
    (got,) = ours.encode([first], [second], Truncation(truncation_direction=side))
    (theirs := hub.tokenizer()).enable_truncation(limit, direction=side)
    expected = theirs.encode(first, second)
    assert (got.ids, got.types) == (expected.ids, expected.type_ids)
