"""The parser of protobuf's text format."""

from google.protobuf.text_format import MessageToString
from hypothesis import given, settings
from hypothesis import strategies as st

from cortex.lib.protos.messages import message
from cortex.lib.protos.text_format import read_text_format

Config = message("tensorflow.serving.ModelServerConfig")


@settings(max_examples=100)
@given(st.text(min_size=1), st.lists(st.integers(0, 2**62), min_size=2), *[st.booleans()] * 4)
def test_the_parser_reads_what_protobuf_writes(path, versions, line, pointy, utf8, short):
    policy = {"specific": {"versions": versions}}
    config = {"base_path": path, "model_version_policy": policy}
    text = MessageToString(
        Config(model_config_list={"config": [config]}),
        as_one_line=line,
        pointy_brackets=pointy,
        as_utf8=utf8,
        use_short_repeated_primitives=short,
    )
    policy["specific"]["versions"] = list(map(str, versions))
    assert read_text_format("f", text) == {"model_config_list": {"config": config}}
