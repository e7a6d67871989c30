"""Trains a small language model in PyTorch on packed rows. TensorFlow is never loaded.

python -m examples.pytorch_lm 'shards/train-*'
"""

import argparse

import torch
from torch import nn

from datalayer import DataLayer, TFRecords, causal_mask, shift_right

WIDTH, HEADS = 64, 4


class LanguageModel(nn.Module):
    def __init__(self, layer: DataLayer) -> None:
        super().__init__()
        self.start_id = layer.start_id
        self.tokens = nn.Embedding(layer.vocab_size, WIDTH)
        self.positions = nn.Embedding(layer.shapes[0][1], WIDTH)
        self.project = nn.Linear(WIDTH, 3 * WIDTH)
        self.logits = nn.Sequential(nn.GELU(), nn.Linear(WIDTH, layer.vocab_size))

    def forward(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        x = self.tokens(shift_right(batch, self.start_id, "source"))
        x = x + self.positions(batch["source_positions"])
        query, key, value = self.project(x).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        allowed = causal_mask(batch, "source")[:, None]
        mixed = nn.functional.scaled_dot_product_attention(query, key, value, allowed)
        return self.logits(x + mixed.transpose(1, 2).flatten(2))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", help="TFRecord shards")
    parser.add_argument("--feature", default="targets", help="the feature that holds the ids")
    options = parser.parse_args()

    corpus = TFRecords(options.files, source=options.feature, target=None)
    layer = DataLayer(corpus, max_tokens=1024, max_length=64, overlong="split", pack=True)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = LanguageModel(layer).to(device)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)

    for step, arrays in enumerate(layer, 1):
        batch = {key: torch.from_numpy(array).to(device) for key, array in arrays.items()}
        real = batch["source_segment_ids"] > 0
        loss = nn.functional.cross_entropy(model(batch)[real], batch["source"][real].long())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 20 == 1 or step == len(layer):
            print(f"Step {step} of {len(layer)}: loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
