"""A tiny chat model whose words are digits, so that it can earn a reward by chance."""

from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests.tiny import save_tiny


def save_digit_model(folder, family="qwen3_moe"):
    words = [*"01234", "<unknown>", "<end>"]
    tokenizer = Tokenizer(models.WordLevel({w: i for i, w in enumerate(words)}, "<unknown>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        eos_token="<end>",
        chat_template="{% for message in messages %}{{ message.content }} {% endfor %}",
    ).save_pretrained(folder)
    return save_tiny(folder, family, vocab_size=len(words), bos_token_id=None, eos_token_id=6)
