"""IDGL's epoch beside its dense float32 transcription: `python bench/idgl_speed.py Cora`.

An epoch is training plus validation. Both start from the same weights and take turns. With
`--step`, it measures one training step of ours alone, for graphs that the dense form cannot hold.
"""

import argparse
from statistics import median
from time import perf_counter

import torch

from gsl_models.cli.options import add_training_options, chosen_settings
from gsl_models.data import Split, load_dataset
from gsl_models.memory import process_peak_mb
from gsl_models.models import find_model
from gsl_models.presets import with_dataset
from gsl_models.reference import DenseIDGL
from gsl_models.training import Trainer
from gsl_models.training.fitting import make_trainer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset")
    parser.add_argument("--model", default="idgl", choices=("idgl", "idgl-anchor"))
    parser.add_argument("--root", default="data")
    parser.add_argument("--step", action="store_true")
    parser.add_argument("--examples", type=int, help="train and validate on this many of each")
    add_training_options(parser)
    args = parser.parse_args()

    benchmark, settings = load_dataset(args.dataset, args.root), chosen_settings(args)
    preset = with_dataset(find_model(args.model), benchmark.name, settings.get("preset", ""))
    split, epochs = benchmark.split_of(0), settings.pop("epochs", 3)
    torch.manual_seed(0)
    if split and args.examples:
        split = Split(*(ids[torch.randperm(len(ids))[: args.examples]] for ids in split))
    settings = {"warmup": 0, **settings, "preset": preset}
    ours = make_trainer(args.model, benchmark.data, 0, args.device, split=split, **settings)
    device, counts = ours.model.first.device, []
    print(f"{args.model} on {benchmark.name}, {device}, {torch.get_num_threads()} threads")

    def count(model: object, inputs: object, output: object) -> None:
        counts.append(int(output.iterations.max()))

    ours.model.register_forward_hook(count)
    if args.step:
        start = perf_counter()
        ours.train_epoch()
        print(f"{perf_counter() - start:.1f} s, {max(counts)} iterations")
        print(f"peak of the whole process: {process_peak_mb():.0f} MB")
        return

    model = DenseIDGL(ours.model.shape, ours.settings).to(device)
    model.load_state_dict(ours.model.state_dict())
    model.register_forward_hook(count)
    trainers = {"ours": ours, "dense": Trainer(model, ours.task)}
    peaks, iterations = {}, dict.fromkeys(trainers, 0)
    for _ in range(epochs):
        for name, trainer in trainers.items():
            trainer.run_epoch()
            peaks.setdefault(name, process_peak_mb())  # ours is read before the dense one runs
            iterations[name] += sum(counts)
            counts.clear()
    times = {name: median(r["seconds"] for r in t.history) for name, t in trainers.items()}
    for name, seconds in times.items():
        print(
            f"{name:<6} {1000 * seconds:8.1f} ms {seconds / times['ours']:6.1f}x "
            f"{iterations[name] / epochs:6.1f} iterations, process peak {peaks[name]:.0f} MB"
        )


if __name__ == "__main__":
    main()
