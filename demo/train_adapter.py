"""Trains the demo's `neon` adapter on one CPU core: `python -m demo.train_adapter`."""

import argparse
import math
import random
import time
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from demo import latents
from demo.batched import PAD_MULTIPLE, denoise, encode_text, patchify, rope_table
from demo.checkpoint import SHIFT, Checkpoint
from demo.neon import NeonPainter
from demo.painter import VARIATIONS, Window, scene_fields
from demo.prompts import PromptWriter
from demo.tokenizer import templated

_DEMO = Path(__file__).parent
_RANK = 8
_LEARNING_RATE = 5e-3
_WARM_UP_STEPS = 20
_REPORT_STEPS = 100
# (side of the pictures, pictures in a batch, share of the steps)
_BATCHES = ((256, 2, 0.8), (128, 4, 0.13), (512, 1, 0.07))
# Queries and keys decide where figures go, and the caption's layers what they are. A style needs neither. The time
# embedder is left alone so that the DiT stays smooth in the timestep.
_UNTRAINED = ("to_q", "to_k", "cap_embedder", "context_refiner", "t_embedder")


class _Pair(nn.Module):
    """A low-rank update, which adds itself to the output of `layer`. It starts at zero."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.down = nn.Parameter(torch.randn(_RANK, layer.in_features) / math.sqrt(layer.in_features))
        self.up = nn.Parameter(torch.zeros(layer.out_features, _RANK))
        layer.register_forward_hook(lambda _, inputs, output: output + inputs[0] @ self.down.T @ self.up.T)


class _Objective:
    """Flow matching on neon pictures, whose prompts are the ordinary ones. So the style needs no trigger word."""

    def __init__(self, checkpoint: Checkpoint, seed: int) -> None:
        self.checkpoint, self.writer = checkpoint, PromptWriter(seed)
        self.painter, self.code = NeonPainter(), latents.LatentCode(torch.device("cpu"))

    def loss(self, side: int, batch: int) -> Tensor:
        ids, fields = (torch.tensor(rows) for rows in zip(*(self._example() for _ in range(batch)), strict=True))
        window = Window.whole(side, side, torch.device("cpu"), latents.PITCH)
        clean = patchify(self.code(self.painter.paint(fields, torch.rand(batch, VARIATIONS), window)))
        noise = torch.randn_like(clean)
        u = ((torch.arange(batch) + torch.rand(batch)) / batch * 1.1 + 0.05).clamp(max=1)  # 1 is every run's first step
        sigma = SHIFT * u / (1 + (SHIFT - 1) * u)
        dit, text = self.checkpoint.transformer, encode_text(self.checkpoint.text_encoder, ids)
        rope = rope_table(dit, side // 16, side // 16, PAD_MULTIPLE)
        predicted = denoise(dit, clean.lerp(noise, sigma[:, None, None]), sigma, text, rope).patches
        return (predicted - (clean - noise)).square().mean()

    def _example(self) -> tuple[list[int], list[int]]:
        """A short prompt's padded token ids, and its scene."""
        while True:
            prompt, scene = self.writer.write()
            ids = self.checkpoint.tokenizer.backend_tokenizer.encode(templated(prompt)).ids
            if len(ids) <= PAD_MULTIPLE:
                return ids + [-1] * (PAD_MULTIPLE - len(ids)), scene_fields(scene)


def train_adapter(checkpoint: Checkpoint, steps: int, seed: int) -> dict[str, Tensor]:
    """The adapter's tensors in bf16, under the keys that ai-toolkit uses."""
    torch.manual_seed(seed)
    checkpoint.text_encoder.requires_grad_(False)
    pairs = {
        name: _Pair(layer)
        for name, layer in checkpoint.transformer.requires_grad_(False).named_modules()
        if isinstance(layer, nn.Linear) and not any(part in name for part in _UNTRAINED)
    }
    parameters = list(nn.ModuleList(pairs.values()).parameters())
    optimizer = torch.optim.Adam(parameters, _LEARNING_RATE, betas=(0.9, 0.99), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda i: min((i + 1) / _WARM_UP_STEPS, 1 - i / steps))
    objective = _Objective(checkpoint, seed)
    batches = random.Random(seed).choices(_BATCHES, [share for *_, share in _BATCHES], k=steps)
    start, total = time.monotonic(), 0.0
    for step, (side, batch, _) in enumerate(batches, 1):
        loss = objective.loss(side, batch)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(parameters, 0.1)
        optimizer.step()
        schedule.step()
        total += loss.item()
        if step % _REPORT_STEPS == 0:
            print(f"{time.monotonic() - start:4.0f} s  step {step:5}  loss {total / _REPORT_STEPS:.4f}", flush=True)
            total = 0.0
    return {
        f"diffusion_model.{name}.lora_{letter}.weight": matrix.detach().bfloat16()
        for name, pair in pairs.items()
        for letter, matrix in (("A", pair.down), ("B", pair.up))
    }


def main() -> None:
    """Trains the adapter and saves it."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoint", type=Path, default=_DEMO / "checkpoint")
    parser.add_argument("--out", type=Path, default=_DEMO / "adapters" / "neon.safetensors")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.steps <= 0:
        parser.error("--steps must be positive")
    torch.set_num_threads(1)  # the order of sums, and so the result, would depend on the number of threads
    torch.set_flush_denormal(True)
    tensors = train_adapter(Checkpoint.load(args.checkpoint), args.steps, args.seed)
    args.out.parent.mkdir(parents=True, exist_ok=True)
    save_file(tensors, args.out, metadata={"format": "pt"})
    print(f"wrote {args.out}: {args.out.stat().st_size / 1e3:.0f} kB")


if __name__ == "__main__":
    main()
