"""What a class and MODEL_METADATA say of the model."""

from typing import Any

from msgspec import Struct, ValidationError, convert

from cortex.config.document import Document
from cortex.lib.errors import SpecError
from cortex.lib.spec.seldon.settings import SeldonSettings, split_image
from cortex.lib.wire.open_inference import DATATYPES
from cortex.lib.wire.seldon_replies import plain
from cortex.lib.wording import quote


class _Item(Struct, forbid_unknown_fields=True):
    name: str = ""
    datatype: str | None = None
    shape: list[int] = []
    messagetype: str = ""
    schema: dict[str, Any] = {}


class _Metadata(Struct, forbid_unknown_fields=True):
    name: str
    versions: list[str]
    platform: str
    inputs: list[_Item]
    outputs: list[_Item]
    custom: dict[str, str]


def model_metadata(own: object, settings: SeldonSettings) -> dict[str, Any]:
    """Raises SpecError or UnwritableResult."""
    name, version = split_image(settings.image)
    metadata: dict[str, Any] = {"name": name, "versions": [version], "platform": ""}
    metadata |= {"inputs": [], "outputs": [], "custom": {}}
    text = (settings.metadata or "{}").encode(errors="replace")
    parts = {"init_metadata": own, "MODEL_METADATA": Document.parse("MODEL_METADATA", text).value}
    for source, part in parts.items():
        if not isinstance(part, dict | None):
            raise SpecError(f"{source}: expected keys and values, got {quote(part)}")
        metadata |= plain(part or {})
    try:
        checked = convert(metadata, _Metadata)
    except ValidationError as error:
        raise SpecError(str(error)) from None
    for item in (*checked.inputs, *checked.outputs):
        if item.datatype not in (None, *DATATYPES):
            raise SpecError(f"{quote(item.datatype)} is not a datatype, such as FP32 or BYTES")
    return metadata
