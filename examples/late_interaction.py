"""Fine-tune an encoder as ColBERT does, with a vector for each token, on text_retrieval.py's task.

python examples/late_interaction.py [--model NAME_OR_FOLDER] [--devices N]
"""

import argparse

import lightning as L
import stdlib_functions
import torch
from text_retrieval import CHUNK_SIZE, MAX_TOKENS, evaluation_loaders, training_samples
from torch.utils.data import DataLoader
from transformers import AutoModel, AutoTokenizer

from lightning_gather.losses import MaxSimLoss, chunked_forward
from lightning_gather.metrics import EmbeddingRetrieval
from lightning_gather.strategies import GatherDDPStrategy


class TokenEncoder(torch.nn.Module):
    def __init__(self, name):
        super().__init__()
        self.transformer = AutoModel.from_pretrained(name).train()
        if getattr(self.transformer, "pooler", None) is not None:
            self.transformer.pooler = None  # DDP objects to parameters that get no gradient

    def forward(self, tokens):
        return self.transformer(**tokens).last_hidden_state


class LateInteraction(L.LightningModule):
    def __init__(self, name):
        super().__init__()
        self.tokenizer, self.encoder = AutoTokenizer.from_pretrained(name), TokenEncoder(name)
        self.loss = MaxSimLoss()
        self.retrieval = EmbeddingRetrieval(top_k=10, score="maxsim")

    def forward(self, texts):
        """The tokens' vectors, and their mask. That stays on the CPU, where it saves most work."""
        tokens = self.tokenizer(
            list(texts), padding=True, truncation=True, max_length=MAX_TOKENS, return_tensors="pt"
        )
        mask = tokens["attention_mask"]
        options = {"chunk_size": CHUNK_SIZE, "chunk_mask": "attention_mask", "chunk_pad_value": 0}
        return chunked_forward(self.encoder, tokens.to(self.device), **options), mask

    def training_step(self, batch):
        tokens, masks = zip(*(self(batch[x]) for x in ("query", "code", "negative")), strict=True)
        loss = self.loss(
            *tokens,
            ids=batch["id"],
            negative_ids=batch["negative_id"],
            query_mask=masks[0],
            document_mask=masks[1],
            negative_mask=masks[2],
        )
        self.log("loss", loss, prog_bar=True, batch_size=len(batch["id"]))
        return loss

    def test_step(self, batch, batch_idx, dataloader_idx):
        if "query" in batch:
            tokens, mask = self(batch["query"])
            self.retrieval.update(tokens, query_mask=mask, relevant_ids=batch["relevant"])
        else:
            tokens, mask = self(batch["code"])
            self.retrieval.update(documents=tokens, document_mask=mask, document_ids=batch["name"])

    def on_test_epoch_end(self):
        self.log_dict(self.retrieval.compute(), sync_dist=True)
        self.retrieval.reset()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-4)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--devices", type=int, help="ranks (default: all GPUs, or 2 CPUs)")
    parser.add_argument("--pairs", type=int, default=320, help="how many to train on")
    parser.add_argument("--corpus", type=int, default=800, help="how many held-out functions")
    parser.add_argument("--batch", type=int, default=64, help="pairs a step, over all ranks")
    args = parser.parse_args()
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0

    L.seed_everything(0, verbose=False)
    trainer = L.Trainer(
        accelerator="cuda" if gpus else "cpu",
        devices=args.devices or gpus or 2,
        strategy=GatherDDPStrategy(),
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
    )
    batch_size = max(2, args.batch // trainer.world_size)
    samples = training_samples(stdlib_functions.load(args.pairs, held_out=False))
    held_out = evaluation_loaders(stdlib_functions.load(args.corpus, held_out=True), batch_size)

    model = LateInteraction(args.model)
    before = trainer.test(model, list(held_out), verbose=False)[0]["ndcg@10"]
    trainer.fit(model, DataLoader(samples, batch_size, shuffle=True))
    after = trainer.test(model, list(held_out), verbose=False)[0]["ndcg@10"]
    if trainer.is_global_zero:
        print(f"nDCG@10 before: {before:.3f}\nnDCG@10 after: {after:.3f}")


if __name__ == "__main__":
    main()
