import matplotlib.pyplot as plt

INK = "#2563eb"
GREY = "#9ca3af"


def draw(cpu, rates, path):
    panels = [
        ("Added CPU, first request (µs, less is better)", cpu["first, 64 at a time, 200 B"]),
        ("Added CPU, replay (µs, less is better)", cpu["replay, 64 at a time, 200 B"]),
        ("First requests per second, FastAPI on uvicorn", rates["first, 64 at a time, 200 B"]),
    ]
    plt.rcParams["svg.fonttype"] = "none"
    figure, axes = plt.subplots(3, figsize=(7, 5.5), height_ratios=(3, 3, 4), layout="constrained")
    for axis, (title, row) in zip(axes, panels, strict=True):
        names = [name for name in ("asgi-idempotency-header", "idemkit", "ours", "bare") if name in row]
        labels = [{"ours": "asgi-idempotency", "bare": "no protection"}.get(name, name) for name in names]
        colours = [INK if name == "ours" else GREY for name in names]
        axis.bar_label(
            axis.barh(labels, [row[name]["median"] for name in names], color=colours), fmt="{:,.0f}", padding=3
        )
        axis.set_title(title, loc="left", fontsize=10)
        axis.set_xticks([])
        axis.margins(x=0.1)
        axis.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path)
