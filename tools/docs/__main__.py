"""Rewrites every generated region of the docs. With --check it only reports the pages that are stale."""

import argparse
import sys

from tools.docs.regions import pages, regenerate


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.docs", description=__doc__)
    parser.add_argument("--check", action="store_true", help="write nothing; exit with 1 if a page is stale")
    only_check = parser.parse_args().check
    is_stale = False
    for page in pages():
        text = regenerate(page)
        if text == page.read_text(encoding="utf-8"):
            continue
        if only_check:
            is_stale = True
            print(f"{page} is stale. Run `python -m tools.docs`.")
        else:
            page.write_text(text, encoding="utf-8")
            print(f"Wrote {page}")
    return 1 if is_stale else 0


if __name__ == "__main__":
    sys.exit(main())
