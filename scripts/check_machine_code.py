"""Fails if the wgmma kernels in a library have lost speed in ways that ptxas does not report.

Usage: check_machine_code.py LIBRARY. Needs the `disassembler` extra.
"""

import os
import re
import subprocess
import sys
from importlib.metadata import distribution

KINDS = (
    "gemm_kernel",
    "short_attention_forward",
    "short_attention_backward",
    "long_attention_forward",
    "long_attention_backward",
)


def tool_folder(package: str) -> str:
    return str(distribution(package).locate_file("nvidia/cu13/bin"))


def wgmma_kernels(library: str) -> dict[str, str]:
    """The SASS of each, by mangled name."""
    listing = subprocess.check_output(
        [f"{tool_folder('nvidia-cuda-cuobjdump')}/cuobjdump", "-sass", "-arch", "sm_90a", library],
        env=os.environ | {"NVDISASM_PATH": tool_folder("nvidia-cuda-nvdisasm")},
        text=True,
    )
    functions = (part.partition("\n") for part in listing.split("Function : ")[1:])
    return {name: code for name, _, code in functions if any(kind in name for kind in KINDS)}


def faults(name: str, code: str) -> list[str]:
    batches = re.findall(r"WARPGROUP\.ARRIVE.*?gsb0", code, re.DOTALL)
    # Leave out the empty batches of wgmma_commit_empty.
    batches = [batch for batch in batches if "gdesc[URZ]" not in batch]
    found = []
    # A block is four wgmma. Serialised, each would have a wait of its own. Attention repeats its
    # waits for each activation, so their number says nothing there.
    serialised = "gemm_kernel" in name and 2 * code.count("WARPGROUP.DEPBAR") > code.count("HGMMA")
    # Only the pre-norm issues them singly, to measure its rows in between.
    split = "PreNorm" not in name and any(batch.count("HGMMA") < 2 for batch in batches)
    if not batches or serialised or split:
        found.append("its wgmma are not issued in batches")
    if any(batch.count("R2UR") > batch.count("HGMMA") for batch in batches):
        found.append("its pipeline has left the uniform registers; see elect_one")
    return found


def main() -> None:
    kernels = wgmma_kernels(sys.argv[1])
    complaints = [
        f"{name}: {fault}" for name, code in kernels.items() for fault in faults(name, code)
    ]
    complaints += [
        f"{sys.argv[1]} has no {kind}" for kind in KINDS if not any(kind in n for n in kernels)
    ]
    if complaints:
        sys.exit("\n".join(complaints))
    print(f"The machine code of {len(kernels)} kernels is in order.")


if __name__ == "__main__":
    main()
