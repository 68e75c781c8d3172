"""Settings that suit a table's size, and the memory that they need."""

from typing import Any

from ..models import ModelSpec
from ..models.settings import Settings

DEFAULT_MODEL = "topk"


def suited_settings(spec: ModelSpec, rows: int, labelled: int, outputs: int) -> dict[str, Any]:
    """What is laid over the model's own defaults. The features come scaled."""
    if spec.name != DEFAULT_MODEL:
        return {"scaling": "none"} | ({"hidden": 64} if outputs > 8 else {})
    return {
        "scaling": "none",
        "monitor": "loss",
        "k": min(max(rows // (4 * outputs), 2), 10),
        "epochs": 100 if labelled < 1000 else 200,
        "reselect": 10 if rows < 20_000 else 25,
        # A prior of fixed strength: the more labels, the less it counts beside their mean loss.
        "weight_decay": min(max(0.75 / labelled, 1e-4), 5e-3),
    }


def training_bytes(settings: Settings, rows: int, features: int, outputs: int, edges: int) -> int:
    """An estimate from the sizes of the tensors that a training step keeps."""

    def setting(name: str, default: Any) -> Any:
        return getattr(settings, name, default) or default

    layers, hidden = setting("layers", 1), settings.hidden
    k = rows if setting("sparsifier", "topk") in ("dense", "knn") else setting("k", 10)
    k = min(k, rows) * (1 + setting("symmetric", False))
    pairs = rows * (k + min(setting("initial_k", 0), rows)) + edges
    per_pair = 200 + (0 if setting("conv", "gcn") == "gcn" else 12 * max(features, hidden))
    per_row = 8 * features + 5 * hidden * layers + (2 * setting("steps", 2) + 10) * outputs
    # IDGL keeps an embedding for each head of each pass, and each pass's edges under top_k.
    passes, heads = setting("iterations", 0), setting("heads", 0)
    per_row += 4 * heads * features + passes * hidden * (8 + 4 * heads)
    pairs += (passes + 1) * rows * min(setting("top_k", 0), rows)
    weights = hidden * (features + outputs + hidden * (layers - 1))
    return 4 * rows * per_row + layers * pairs * per_pair + 24 * weights
