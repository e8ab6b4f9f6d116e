"""What callers call a network's inputs and outputs: mapping_config.json may rename them."""

from pathlib import Path
from typing import Any

from cortex.config.document import Document
from cortex.config.validation import normal_keys
from cortex.lib.errors import ModelError, StartError
from cortex.lib.log import logger
from cortex.lib.model.layout import MAPPING
from cortex.lib.wording import listing, quote

_SIDES = {"inputs": "in", "outputs": "out"}


def public_names(network: Any, mapping: Path | None) -> tuple[list[str], list[str]]:
    """Of its inputs and of its outputs, in order. Raises ModelError."""
    renamed = _read(mapping) if mapping else {}
    inputs, outputs = (_names(getattr(network, x), x, renamed.get(x, {})) for x in _SIDES)
    return inputs, outputs


def _read(path: Path) -> dict[str, dict[str, str]]:
    try:
        content = Document.read(MAPPING, path).value
    except StartError as error:
        raise ModelError(str(error)) from None
    sides = normal_keys(content)
    form = 'expected {"inputs": {"tensor": "new name"}, "outputs": {...}}'
    if not isinstance(content, dict):
        raise ModelError(f"{MAPPING}: {form}, got {quote(content)}")
    for side, names in sides.items():
        is_mapping = side in _SIDES and isinstance(names, dict)
        if not (is_mapping and all(isinstance(x, str) and x for x in names.values())):
            raise ModelError(f"{MAPPING}: {form}, got {quote({side: names})}")
    return sides


def _names(ports: list[Any], side: str, renamed: dict[str, str]) -> list[str]:
    """A tensor may have several names, or none."""
    public, unused = [], set(renamed)
    for at, port in enumerate(ports):
        own = [port.any_name, *sorted(port.names)] if port.names else [f"{_SIDES[side]}_{at}"]
        unused -= set(own)
        if (name := next((renamed[x] for x in own if x in renamed), own[0])) in public:
            raise ModelError(f"two {side} are named {quote(name)}; rename one")
        public.append(name)
    if unused:
        text = "%s: not acted on: %s; the model's %s are %s"
        logger.warning(text, MAPPING, listing(sorted(unused)), side, listing(public))
    return public
