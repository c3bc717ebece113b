"""Hugging Face models that are made here, so that the tests download nothing."""

import string

import torch


def save_bert(folder, kind="BertModel"):
    """A BERT with no dropout and a tokenizer of single letters. Returns the folder's name."""
    import transformers

    folder.mkdir(parents=True, exist_ok=True)
    letters = string.ascii_lowercase + string.digits + string.punctuation
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{x}" for x in letters)]
    (folder / "vocab.txt").write_text("\n".join(tokens))
    sizes = {"hidden_size": 16, "intermediate_size": 32, "vocab_size": len(tokens)}
    no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    config = transformers.BertConfig(
        num_hidden_layers=1, num_attention_heads=2, num_labels=1, **sizes, **no_dropout
    )
    torch.manual_seed(0)
    getattr(transformers, kind)(config).save_pretrained(folder)
    transformers.BertTokenizerFast.from_pretrained(folder).save_pretrained(folder)
    return str(folder)
