"""Shows what the cache holds, or clears it. No answer depends on it; it only saves time.

Usage: hidc-tce cache [--clear] [--json]

XDG_CACHE_HOME names its place, and HIDC_TCE_CACHE_GIGABYTES its size limit.

Example: hidc-tce cache --clear
"""

import json

from absl import flags

from feature_extraction.common.command import run_command

_CLEAR = flags.DEFINE_bool("clear", False, "Delete all that it holds.")
_JSON = flags.DEFINE_bool("json", False, "Print JSON instead of a table.")


def main() -> None:
    from feature_extraction.common.cache_folder import PARTS, cache_folder, clear, size_limit, usage

    folder, limit = cache_folder(), size_limit()
    if _CLEAR.value:
        clear()
    sizes = usage()
    total = sum(sizes.values())
    if _JSON.value:
        print(json.dumps({"folder": str(folder), "bytes": total, "limit": limit, "parts": sizes}))
        return
    print(f"{folder} holds {total / 1e6:,.1f} MB. Its limit is {limit / 1e9:g} GB.")
    for part, size in sizes.items():
        print(f"  {part:<10}{size / 1e6:>10,.1f} MB  {PARTS[part]}")


if __name__ == "__main__":
    run_command(main, accelerator="none")
