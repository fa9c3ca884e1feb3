"""The first manifest that `farm init` writes."""

import json
import re
from collections.abc import Sequence

from farm.manifest.sections import DYNAMIC, FORMAT


def starter_manifest(model: str, name: str, dims: Sequence[str]) -> str:
    """Builds as it stands, with every dim dynamic. A relative `model` starts from the manifest's folder."""
    lines = [f"format: {FORMAT}", "jobs:", f"  - name: {_scalar(name)}", f"    model: {_scalar(model)}"]
    if dims:
        lines.append(
            "    dims:  # A size makes faster code. A list, such as [1, 8], makes a variant for each."
        )
        lines += [f"      {_scalar(dim)}: {DYNAMIC}" for dim in dict.fromkeys(dims)]
    lines.append("    targets: [host]  # `farm targets` lists the others.")
    return "\n".join(lines) + "\n"


def _scalar(text: str) -> str:
    if re.fullmatch(r"(hf://)?[\w/][\w./-]*", text) and text.lower() != "null":
        return text
    quoted = json.dumps(text, ensure_ascii=False)
    return "".join(each if each.isprintable() else f"\\U{ord(each):08x}" for each in quoted)
