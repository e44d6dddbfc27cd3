"""The sentence with which a remedy names `qcompiler optimize`."""

import re


def with_hint(remedy: str, allow: str | None) -> str:
    command = "qcompiler optimize" + f" --allow {allow}" * bool(allow)
    return f"`{command}` repairs this. By hand: {without_hint(remedy)}"


def without_hint(remedy: str) -> str:
    return re.sub(r"^`qcompiler optimize[^`]*` repairs this. By hand: ", "", remedy)


def allowance_in(remedy: str) -> str | None:
    found = re.match(r"`qcompiler optimize --allow ([\w,]+)`", remedy)
    return found and found[1]
