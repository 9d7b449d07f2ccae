"""Draws docs/consuming.svg from the table in docs/performance.md."""

import re
from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"
PICTURE = DOCS / "consuming.svg"
_LEFT, _LONGEST, _ROW = 170, 400, 26


def chart() -> str:
    rows = re.findall(
        r"^\| (.+) \| 100 \| ([\d,]+) \|", (DOCS / "performance.md").read_text(), re.M
    )
    rates = {name: int(figure.replace(",", "")) for name, figure in rows}
    parts = ['<text x="16" y="24" font-weight="600">Messages a second, at prefetch 100</text>']
    for number, (name, rate) in enumerate(rates.items()):
        top, width = 40 + number * _ROW, round(rate / max(rates.values()) * _LONGEST)
        colour = "#3557d6" if name == "amqpmgr" else "#a3abba"
        parts += (
            f'<text x="16" y="{top + 14}">{name}</text>',
            f'<rect x="{_LEFT}" y="{top}" width="{width}" height="18" rx="2" fill="{colour}"/>',
            f'<text x="{_LEFT + width + 8}" y="{top + 14}">{rate:,}</text>',
        )
    size = f'width="640" height="{50 + len(rates) * _ROW}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} style="font: 13px sans-serif">'
    return "\n".join((head, f'<rect {size} rx="6" fill="#fff"/>', *parts, "</svg>\n"))


if __name__ == "__main__":
    PICTURE.write_text(chart())
