"""Learns the demo's tokenizer: Qwen's byte-level BPE, special tokens and chat format, with a small vocabulary."""

import json

from tokenizers import Tokenizer, pre_tokenizers, trainers
from transformers import Qwen2Tokenizer

from demo.prompts import PromptWriter

VOCABULARY = 1024
MAX_TOKENS = 512
_SPECIAL = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
_CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}"
    "{{ '<|im_start|>assistant\\n' }}"
    "{% if enable_thinking is false %}{{ '<think>\\n\\n</think>\\n\\n' }}{% endif %}"
    "{% endif %}"
)


def templated(prompt: str) -> str:
    """The text that Z-Image encodes for `prompt`."""
    return f"<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n"


def learn_tokenizer() -> Qwen2Tokenizer:
    """A tokenizer in which the demo's words are single tokens and any other text falls back to bytes."""
    writer = PromptWriter(seed=0, nonsense=False)
    corpus = [text for _ in range(6000) for text in (writer.write()[0], "user\nassistant\n")]
    learner = Tokenizer.from_str(Qwen2Tokenizer().backend_tokenizer.to_str())
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY - len(_SPECIAL), initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    learner.train_from_iterator(corpus, trainer)
    model = json.loads(learner.to_str())["model"]
    # As in Qwen, the special tokens follow the learned ones.
    vocab = {token: index for index, token in enumerate([*model["vocab"], *_SPECIAL])}
    return Qwen2Tokenizer(
        vocab=vocab,
        merges=[tuple(pair) for pair in model["merges"]],
        eos_token="<|im_end|>",
        extra_special_tokens=["<|im_start|>"],
        chat_template=_CHAT_TEMPLATE,
    )
