"""The side-by-side figures as one picture."""

# Measure -> its figure, and the words for it.
PANELS = {
    "burst": ("ms", "10,000 entries due together: ms to the last message"),
    "steady": ("CPU µs a message", "1,000 entries a second: µs of CPU a message"),
}
COLOURS = {"anchorbeat": "#2f7d32", "RedBeat": "#9aa0a6"}
LEFT, LONGEST_BAR, LINE = 100, 440, 24


def chart(medians):
    """Return an SVG text. Each panel has its own scale, which starts at zero."""
    parts, y = [], 0
    for measure, (figure, title) in PANELS.items():
        y += LINE + 10
        parts.append(f'<text x="12" y="{y}" font-weight="bold">{title}</text>')
        values = {label: medians[measure][label][figure] for label in COLOURS}
        for label, value in values.items():
            y += LINE
            width = value / max(values.values()) * LONGEST_BAR
            parts += [
                f'<text x="12" y="{y}">{label}</text>',
                f'<rect x="{LEFT}" y="{y - 14}" width="{width:.1f}" height="18" '
                f'fill="{COLOURS[label]}"/>',
                f'<text x="{LEFT + width + 6:.1f}" y="{y}">{value:,.{int(value < 100)}f}</text>',
            ]
    size = f'width="{LEFT + LONGEST_BAR + 70}" height="{y + LINE}"'
    font = 'font-family="sans-serif" font-size="14"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font}>'
    return "\n".join([opening, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])
