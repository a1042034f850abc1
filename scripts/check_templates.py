"""Checks that the gateway speaks each chat template's own format: check_templates.py FOLDER_OR_FILE...

For each `*.jinja`, what it renders for the assistant's turns must parse back, whole and in pieces, and pass
llguidance with the gateway's grammar. The next prompt must equal transformers' own, and the reasoning effort
must change it if the template has a switch. Markers are tried as special tokens, added tokens and text.
It exits with 1 if a check fails. A template that the gateway refuses is listed with the reason.
"""

import argparse
import asyncio
import sys
from collections import Counter
from pathlib import Path

from templates.verdict import check


async def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="+", type=Path, metavar="FOLDER_OR_FILE")
    parser.add_argument("--faults", type=int, default=3, help="how many to print for each template")
    options = parser.parse_args()
    files = [file for it in options.paths for file in (sorted(it.glob("*.jinja")) if it.is_dir() else [it])]
    if not files:
        parser.error("there is no *.jinja file in these folders")
    results, counts = dict[str, tuple[str, str, list[str]]](), Counter[str]()
    for file in files:
        if (source := file.read_text()) not in results:
            results[source] = await check(source)
        verdict, line, faults = results[source]
        counts[verdict] += 1
        print(f"{verdict:8} {file.parent.name}/{file.stem}: {line}", flush=True)
        for fault in faults[: options.faults]:
            print(f"           {fault}")
    print(", ".join(f"{count} {verdict}" for verdict, count in counts.most_common()))
    return int("FAILED" in counts)


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
