"""What top-k attention costs a pretrained language model: `python bench/perplexity.py FOLDER`.

The folder's files are joined in order of name, and cut into windows that are scored separately.
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from gsl_kernels.integrations.transformers import convert


@torch.no_grad()
def perplexity(model: torch.nn.Module, windows: torch.Tensor) -> float:
    losses = [model(tokens[None], labels=tokens[None], use_cache=False).loss for tokens in windows]
    return float(torch.stack(losses).mean().exp())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="of text files")
    parser.add_argument("--encoding", default="utf-8")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--length", type=int, default=1024, help="tokens in a window")
    parser.add_argument("--windows", type=int, default=8)
    parser.add_argument("--k", type=int, nargs="+", default=[16, 64, 256, 1024])
    args = parser.parse_args()
    text = "\n\n".join(file.read_text(args.encoding) for file in sorted(args.folder.iterdir()))
    tokens = AutoTokenizer.from_pretrained(args.model)(text, verbose=False).input_ids
    windows = torch.tensor(tokens).unfold(0, args.length, args.length)[: args.windows]
    model = AutoModelForCausalLM.from_pretrained(args.model).eval()
    print(f"{len(windows)} windows of {args.length} tokens")
    print(f"dense: {perplexity(model, windows):.1f}", flush=True)
    for k in args.k:
        print(f"k = {k}: {perplexity(convert(model, k), windows):.1f}", flush=True)


if __name__ == "__main__":
    main()
