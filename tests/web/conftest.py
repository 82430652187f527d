"""The TypeScript client's own functions, called through Node."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

BUILT = Path(__file__).parents[2] / "clients/web/dist"


@pytest.fixture(scope="session")
def in_node():
    """Evaluate an expression of `library`, `kernel` and `given`, and return its value."""
    if not (shutil.which("node") and (BUILT / "kernel.wasm").exists()):
        pytest.skip("needs Node, and 'make page'")

    def evaluate(expression, given):
        program = f"""
            import {{ readFileSync }} from "node:fs";
            import * as library from "./library.js";
            const kernel = await WebAssembly.compile(readFileSync("kernel.wasm"));
            const given = JSON.parse(readFileSync(0, "utf8"));
            const plain = (_, value) => ArrayBuffer.isView(value) ? Array.from(value) : value;
            console.log(JSON.stringify(await ({expression}), plain));
        """
        command = ["node", "--input-type=module", "-e", program]
        return json.loads(
            subprocess.check_output(command, cwd=BUILT, input=json.dumps(given), text=True)
        )

    return evaluate
