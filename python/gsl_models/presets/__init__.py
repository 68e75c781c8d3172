"""Named settings, and how a call's arguments become a model's `Settings`.

The presets are the TOML files in this folder. A table `[NAME]` applies to any task, and
`["NAME/node"]` or `["NAME/graph"]` to one level. Later values win, in this order:

1. the defaults of the model's settings class;
2. the table `node` or `graph`, by the task;
3. the table `no-edges`, if the data has none;
4. the values that the model's name fixes, such as the pooling of `dgsln-h`;
5. the presets that the `preset` setting names;
6. the caller's own values.
"""

from .lookup import resolve, with_dataset

__all__ = ["resolve", "with_dataset"]
