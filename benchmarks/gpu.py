"""Trains a Transformer in PyTorch on a GPU: real tokens per second, and the wait for input.

python -m benchmarks.gpu [--width 1024] [--steps 100] [--budgets 4096 32768]
"""

import argparse
import itertools
import time

import torch
from torch import nn
from torch.nn import attention, functional

from benchmarks.harness import print_table, scratch, wmt_copies
from datalayer import (
    DataLayer,
    causal_mask,
    cross_attention_mask,
    self_attention_mask,
    shift_right,
    with_segments,
)

Batch = dict[str, torch.Tensor]

MAX_LENGTH, HEAD_WIDTH, DEPTH = 256, 64, 6
FEEDS = {
    "multiple 1": {"pad_to_multiple": 1},
    "multiple 8": {},
    "multiple 64": {"pad_to_multiple": 64},
    "32 shapes": {"max_shapes": 32},
    "packed": {"pack": True},
}


class Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.query, self.out = nn.Linear(width, width), nn.Linear(width, width)
        self.key_value = nn.Linear(width, 2 * width)

    def forward(
        self, x: torch.Tensor, mask: torch.Tensor, memory: torch.Tensor | None = None
    ) -> torch.Tensor:
        normed = self.norm(x)
        parts = (
            self.query(normed),
            *self.key_value(normed if memory is None else memory).chunk(2, 2),
        )
        heads = (part.unflatten(2, (-1, HEAD_WIDTH)).transpose(1, 2) for part in parts)
        mixed = functional.scaled_dot_product_attention(*heads, mask[:, None])
        return x + self.out(mixed.transpose(1, 2).flatten(2))


class Transformer(nn.Module):
    def __init__(self, vocab_size: int, width: int) -> None:
        super().__init__()

        def feed_forward() -> nn.Module:
            inner = nn.Linear(width, 4 * width), nn.ReLU(), nn.Linear(4 * width, width)
            return nn.Sequential(nn.LayerNorm(width), *inner)

        def stack(attentions: int) -> nn.ModuleList:
            return nn.ModuleList(
                nn.ModuleList([*(Attention(width) for _ in range(attentions)), feed_forward()])
                for _ in range(DEPTH)
            )

        self.tokens, self.places = nn.Embedding(vocab_size, width), nn.Embedding(MAX_LENGTH, width)
        self.encoder, self.decoder = stack(1), stack(2)
        self.norm = nn.LayerNorm(width)
        self.logits = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, vocab_size))

    def forward(self, batch: Batch) -> torch.Tensor:
        """The mean loss of the real target tokens."""
        batch = with_segments(batch)
        own, causal, cross = (
            mask(batch) for mask in (self_attention_mask, causal_mask, cross_attention_mask)
        )
        memory = self.tokens(batch["source"]) + self.places(batch["source_positions"])
        for attend, feed_forward in self.encoder:
            memory = attend(memory, own)
            memory = memory + feed_forward(memory)
        memory = self.norm(memory)
        x = self.tokens(shift_right(batch, 1)) + self.places(batch["target_positions"])
        for attend, look_up, feed_forward in self.decoder:
            x = look_up(attend(x, causal), cross, memory)
            x = x + feed_forward(x)
        labels = batch["target"].flatten().long()
        return functional.cross_entropy(self.logits(x).flatten(0, 1), labels, ignore_index=0)


def train(layer: DataLayer, width: int, steps: int, device: str) -> list[str]:
    """Times `steps` steps, after a fifth as many to warm up."""
    torch.manual_seed(0)
    model = Transformer(layer.vocab_size, width).to(device)
    optimizer = torch.optim.Adam(model.parameters(), 1e-4, fused=True)
    batches = iter(layer)
    for count in steps // 5 + 1, steps:
        started, waited, tokens, places = time.perf_counter(), 0.0, 0, 0
        for _ in range(count):
            asked = time.perf_counter()
            arrays = next(batches)
            waited += time.perf_counter() - asked
            tokens += sum(int(arrays[f"{name}_length"].sum()) for name in layer.names)
            places += sum(arrays[name].size for name in layer.names)
            batch = {
                k: torch.from_numpy(a).to(device, non_blocking=True) for k, a in arrays.items()
            }
            with torch.autocast(device, torch.bfloat16):
                loss = model(batch)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        last_loss = loss.item()  # Waits for the device.
        seconds = time.perf_counter() - started
    return [
        f"{tokens / seconds:,.0f}",
        f"{1 - tokens / places:.1%}",
        f"{1000 * seconds / steps:.1f}",
        f"{waited / seconds:.2%}",
        f"{last_loss:.2f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=1024, help="of the model")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--budgets", type=int, nargs="+", default=[4096, 32768])
    parser.add_argument("--device", default="cuda")
    options = parser.parse_args()
    if options.device == "cuda":
        print(torch.cuda.get_device_name(), "with PyTorch", torch.__version__, end="\n\n")
    # cuDNN's attention compiles for each shape, which would swamp a short run.
    backends = [attention.SDPBackend.EFFICIENT_ATTENTION, attention.SDPBackend.MATH]
    with scratch() as folder, attention.sdpa_kernel(backends):
        files, rows = wmt_copies(folder, 32), []
        for budget, name in itertools.product(options.budgets, FEEDS):
            layer = DataLayer(
                files, "train", budget, max_length=MAX_LENGTH, epochs=None, **FEEDS[name]
            )
            rows.append([budget, name, *train(layer, options.width, options.steps, options.device)])
    header = "max_tokens", "Batches", "Real tokens/s", "Padding", "ms a step", "Waiting", "Loss"
    print_table(header, rows)


if __name__ == "__main__":
    main()
