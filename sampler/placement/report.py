"""One HTML page that explains a plan. Its charts are inline SVG: no script, no network."""

from collections.abc import Sequence
from html import escape

import numpy as np

from sampler.placement.cost import curve, device_loads, device_times, overrun, step_time
from sampler.placement.records import Floats, Plan, Profile, Trace

_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1d2433; background: #fff;
       max-width: 900px; margin: 2em auto; padding: 0 1em }
h2 { margin: 1.8em 0 .2em } p { margin: .3em 0 .8em } .note { color: #566074 }
.lead { font-size: 1.25em } .warning { background: #fff3cd; padding: .5em .8em }
svg { width: 100% } svg text { font-size: 12px; fill: #566074 }
table { border-collapse: collapse; width: 100% } th, td { padding: .3em .6em; text-align: left }
tr { border-bottom: 1px solid #e3e6ec } td:last-child { width: 48% }
.bar { font-size: 12px; white-space: nowrap } .bar i { margin-right: .5em; height: 10px }
i { display: inline-block; width: 11px; height: 11px }
.key { margin-right: 1em; white-space: nowrap }
"""
_GREY = "#b4bac6"
_WIDTH, _LEFT = 900, 64  # a chart's width, and the part of it that holds the vertical axis


def render(trace: Trace, profile: Profile, before: Plan, after: Plan) -> str:
    steps, layers, experts = trace.counts.shape
    old, new = device_times(trace, profile, before), device_times(trace, profile, after)
    old_ms, new_ms = (step_time(trace, profile, plan).whole for plan in (before, after))
    covered = "time per step" if profile.rest else "MoE time per step"
    saving = 1 - new_ms / old_ms
    reach = int(max(device_loads(trace, profile, plan).max() for plan in (before, after)))
    warning = overrun(trace, profile, before, after)
    key = " ".join(f'<span class="key">{_label(profile, d)}</span>' for d in range(old.shape[2]))
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Expert placement</title><style>{_STYLE}</style></head><body>
<h1>Expert placement</h1>
<p class="lead">Predicted {covered} goes from {old_ms:.3f} ms to {new_ms:.3f} ms:
<b>{abs(saving):.1%} {"less" if saving >= 0 else "more"}</b>.</p>
<p class="note">Before: {escape(before.source)}. After: {escape(after.source)}.
Priced by {escape(profile.source)} (tile {profile.tile}) on {escape(trace.source)}
({steps} steps, {layers} MoE layers, {experts} experts).</p>
{f'<p class="warning">{warning}</p>' if warning else ""}
<h2>The whole step</h2>
{_whole_step(trace, profile, before, after)}
<h2>Experts' time per device</h2>
<p class="note">Each layer waits for its slowest device. Grey is before, colour is after.</p>
{_device_table(profile, before, after, old, new)}
<h2>Device curves</h2>
<p class="note">One layer's time against load, as far as this trace goes. Equal curves overlap.</p>
<p>{key}</p>{_curves(profile, reach)}
{_expert_maps(trace, profile, after, key)}
</body></html>
"""


def _colour(device: int) -> str:
    # Stepping the hue by the golden angle gives distinct colours for any number of devices.
    return f"hsl({(215 + device * 137.5) % 360:.0f} 60% {(45, 58, 36)[device % 3]}%)"


def _label(profile: Profile, device: int) -> str:
    return f'<i style="background:{_colour(device)}"></i> {escape(profile.devices[device].name)}'


def _whole_step(trace: Trace, profile: Profile, before: Plan, after: Plan) -> str:
    if not (rest := profile.rest):
        return '<p class="note">This profile times only the experts, so a step gains less.</p>'
    times = {
        "Before, with equal shares of the sequences": step_time(trace, profile, before, equal=True),
        "Before": step_time(trace, profile, before),
        "After": step_time(trace, profile, after),
    }
    longest = max(time.whole for time in times.values())
    rows = [
        (name, f"{time.experts:.3f}", f"{time.rest:.3f}", _bar(time.whole, longest, _GREY))
        for name, time in list(times.items())[rest.microseconds == rest.equal_microseconds :]
    ]
    return f"""<p class="note">The rest is attention, sampling and the devices' exchanges. It was
timed with {", ".join(map(str, rest.sequences))} sequences of {rest.context} tokens.</p>
{_table(("", "Experts, ms", "The rest, ms", "Whole step, ms"), rows)}"""


def _bar(ms: float, longest: float, colour: str) -> str:
    style = f"width:{80 * ms / longest:.1f}%;background:{colour}"
    return f'<div class="bar"><i style="{style}"></i>{ms:.3f}</div>'


def _table(heads: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [
        "".join(f"<th>{head}</th>" for head in heads),
        *("".join(f"<td>{cell}</td>" for cell in cells) for cells in rows),
    ]
    return f"<table>{''.join(f'<tr>{line}</tr>' for line in lines)}</table>"


def _device_table(profile: Profile, before: Plan, after: Plan, old: Floats, new: Floats) -> str:
    busy = np.array([times.sum(axis=1).mean(axis=0) / 1000 for times in (old, new)])
    slowest = [times == times.max(axis=2, keepdims=True) for times in (old, new)]
    # Devices that tie for slowest split that step, so that the column adds up to 100%.
    blame = [(s / s.sum(axis=2, keepdims=True)).mean(axis=(0, 1)) for s in slowest]
    rows = []
    for d in range(len(profile.devices)):
        held = [f"{(p.device_of_expert == d).sum(axis=1).mean():.1f}" for p in (before, after)]
        last = [f"{share[d]:.0%}" for share in blame]
        bars = _bar(busy[0, d], busy.max(), _GREY) + _bar(busy[1, d], busy.max(), _colour(d))
        rows.append((_label(profile, d), " → ".join(held), " → ".join(last), bars))
    return _table(("Device", "Experts per layer", "Finishes last", "Busy ms per step"), rows)


def _curves(profile: Profile, reach: int) -> str:
    loads = np.array([*(load for load in profile.load if load < reach), reach])
    times = np.array([curve(profile, d, loads) for d in range(len(profile.devices))])
    width, height = _WIDTH - _LEFT - 20, 240
    parts = []
    for time in _ticks(times.max()):
        y = height * (1 - time / times.max())
        parts.append(f'<path d="M0 {y:.1f}h{width}" stroke="#e3e6ec"/>')
        parts.append(_text(-8, y + 4, f"{time:g}", "end"))
    parts += [_text(width * load / reach, height + 18, f"{load:g}") for load in _ticks(reach)]
    xs = width * loads / reach
    for d, ys in enumerate(height * (1 - times / times.max())):
        points = " ".join(f"{x:.1f},{y:.1f}" for x, y in zip(xs, ys, strict=True))
        parts.append(
            f'<polyline points="{points}" fill="none" stroke="{_colour(d)}" stroke-width="2">'
            f"<title>{escape(profile.devices[d].name)}</title></polyline>"
        )
    return _chart(parts, height, "load (tokens, rounded up to tiles)", "microseconds")


def _expert_maps(trace: Trace, profile: Profile, plan: Plan, key: str) -> str:
    tokens = trace.counts.mean(axis=0)
    heat = [
        [(f"hsl(18 85% {98 - 70 * n / tokens.max():.0f}%)", f"{n:.1f} tokens") for n in row]
        for row in tokens
    ]
    owners = [
        [(_colour(d), escape(profile.devices[d].name)) for d in row]
        for row in plan.device_of_expert
    ]
    return f"""<h2>Expert heat</h2>
<p class="note">Mean tokens per step, from 0 (lightest) to {tokens.max():.1f} (darkest).</p>
{_grid(heat)}
<h2>Device of each expert</h2><p>{key}</p>{_grid(owners)}"""


def _grid(cells: list[list[tuple[str, str]]]) -> str:
    """Draws a (colour, tooltip) per layer and expert."""
    width, height = (_WIDTH - _LEFT - 20) / len(cells[0]), max(300 // max(len(cells), 15), 6)
    parts = [
        f'<rect x="{expert * width:.1f}" y="{layer * height}" width="{width * 0.94:.1f}" '
        f'height="{height - 1}" fill="{colour}">'
        f"<title>layer {layer}, expert {expert}: {tip}</title></rect>"
        for layer, row in enumerate(cells)
        for expert, (colour, tip) in enumerate(row)
    ]
    bottom = len(cells) * height
    for layer in range(0, len(cells), -(-len(cells) // 8)):
        parts.append(_text(-8, (layer + 0.5) * height + 4, str(layer), "end"))
    for expert in range(0, len(cells[0]), -(-len(cells[0]) // 16)):
        parts.append(_text((expert + 0.5) * width, bottom + 18, str(expert)))
    return _chart(parts, bottom, "expert", "MoE layer")


def _ticks(top: float) -> Floats:
    """Round numbers from 0 to at most `top`."""
    unit = 10 ** np.floor(np.log10(top / 4))
    step = next(unit * size for size in (1, 2, 5, 10) if top / (unit * size) < 8)
    ticks: Floats = np.arange(top // step + 1) * step
    return ticks


def _text(x: float, y: float, text: str, anchor: str = "middle") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{text}</text>'


def _chart(parts: list[str], height: int, across: str, up: str) -> str:
    return (
        f'<svg viewBox="{-_LEFT} -20 {_WIDTH} {height + 64}" role="img" '
        f'aria-label="{up} against {across}">{"".join(parts)}'
        f"{_text((_WIDTH - _LEFT) / 2, height + 38, across)}"
        f'<g transform="rotate(-90)">{_text(-height / 2, 14 - _LEFT, up)}</g></svg>'
    )
