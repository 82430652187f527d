"""Print the paper's tables of projected ε: python -m experiments.epsilon_tables [--accountant A]"""

import argparse
import tomllib
from pathlib import Path

import fedpriv
from fedpriv.accounting.accountants import ACCOUNTANTS, format_epsilon

TABLES = Path(__file__).parent / "studies" / "epsilon-tables.toml"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--accountant", choices=ACCOUNTANTS, default="moments")
    accountant = parser.parse_args().accountant
    for table in tomllib.loads(TABLES.read_text("utf-8"))["table"]:
        print(f"\n{table['title']}; projected ε by the {accountant} accountant, by rounds")
        header = ["users", "a round", "z", *(f"{rounds:,}" for rounds in table["rounds"])]
        print("".join(f"{cell:>14}" for cell in header))
        for row in table["rows"]:
            plans = (
                fedpriv.plan(**row, rounds=rounds, delta=table.get("delta"), accountant=accountant)
                for rounds in table["rounds"]
            )
            cells = [*(f"{v:,}" for v in row.values()), *(format_epsilon(p.epsilon) for p in plans)]
            print("".join(f"{cell:>14}" for cell in cells))


if __name__ == "__main__":
    main()
