"""Fine-tune a sentence encoder to find a function of Python's standard library by its docstring.

python examples/text_retrieval.py [--model NAME_OR_FOLDER] [--devices N] [--no-mining]
"""

import argparse

import lightning as L
import stdlib_functions
import torch
from torch.utils.data import DataLoader

from lightning_gather import all_gather, search
from lightning_gather.callbacks import GatherPredictionWriter
from lightning_gather.losses import InfoNCELoss, chunked_forward
from lightning_gather.metrics import EmbeddingRetrieval
from lightning_gather.strategies import GatherDDPStrategy

try:
    from transformers import AutoModel, AutoTokenizer
except ImportError as error:
    raise SystemExit(f'{error}. In the clone, run: pip install ".[text]"') from error

MAX_TOKENS = 64
CHUNK_SIZE = 16  # rows whose activations are in memory at once


class MeanPooled(torch.nn.Module):
    def __init__(self, name):
        super().__init__()
        self.transformer = AutoModel.from_pretrained(name).train()
        if getattr(self.transformer, "pooler", None) is not None:
            self.transformer.pooler = None  # DDP objects to parameters that get no gradient

    def forward(self, tokens):
        states, mask = self.transformer(**tokens).last_hidden_state, tokens["attention_mask"]
        return (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


class CodeSearch(L.LightningModule):
    def __init__(self, name, functions=(), batch_size=32, mining=True):
        super().__init__()
        self.functions, self.batch_size, self.mining = functions, batch_size, mining
        self.tokenizer, self.encoder = AutoTokenizer.from_pretrained(name), MeanPooled(name)
        self.loss = InfoNCELoss(temperature=0.05)
        self.retrieval = EmbeddingRetrieval(top_k=10)

    def forward(self, texts):
        tokens = self.tokenizer(
            list(texts), padding=True, truncation=True, max_length=MAX_TOKENS, return_tensors="pt"
        )
        return chunked_forward(
            self.encoder, tokens.to(self.device), chunk_size=CHUNK_SIZE, chunk_mask="attention_mask"
        )

    @torch.no_grad()
    def mine_negatives(self):
        """For each docstring, the number of the wrong function that the model likes best."""
        shares = torch.arange(len(self.functions)).tensor_split(self.trainer.world_size)
        own = [self.functions[number] for number in shares[self.global_rank]]
        self.eval()
        queries, code = self(x.summary for x in own), self(x.code for x in own)
        self.train()
        numbers = {}
        for number, function in enumerate(self.functions):
            numbers.setdefault(function.summary, []).append(number)
        # Each rank searches all ranks' code. What scores nearly as high as the positive is often
        # right too, and training against it does harm.
        _, found = search(
            queries,
            code,
            k=1,
            exclude_ids=[numbers[x.summary] for x in own],
            max_score=0.95 * torch.cosine_similarity(queries, code),
        )
        return all_gather(found[:, 0]).tolist()  # -1, for none found, picks the last function

    def train_dataloader(self):
        negatives = self.mine_negatives() if self.mining else None
        samples = training_samples(self.functions, negatives)
        return DataLoader(samples, self.batch_size, shuffle=True)

    def training_step(self, batch):
        embeddings = (self(batch[key]) for key in ("query", "code", "negative"))
        loss = self.loss(*embeddings, ids=batch["id"], negative_ids=batch["negative_id"])
        self.log("loss", loss, prog_bar=True, batch_size=len(batch["id"]))
        return loss

    def test_step(self, batch, batch_idx, dataloader_idx):
        if "query" in batch:
            self.retrieval.update(queries=self(batch["query"]), relevant_ids=batch["relevant"])
        else:
            self.retrieval.update(documents=self(batch["code"]), document_ids=batch["name"])

    def on_test_epoch_end(self):
        self.log_dict(self.retrieval.compute(), sync_dist=True)
        self.retrieval.reset()

    def predict_step(self, batch):
        return {"name": batch["name"], "embedding": self(batch["code"])}

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-4)


def training_samples(functions, negatives=None):
    """Without ``negatives``, a function's is the one before it, nearly always from its own file.

    Functions with one docstring get one id, which keeps them out of each other's negatives.
    """
    ids = {function.summary: number for number, function in enumerate(functions)}
    others = [functions[number] for number in negatives or range(-1, len(functions) - 1)]
    return [
        {"query": own.summary, "code": own.code, "id": ids[own.summary]}
        | {"negative": other.code, "negative_id": ids[other.summary]}
        for own, other in zip(functions, others, strict=True)
    ]


def evaluation_loaders(functions, batch_size):
    """The queries, each with every function that has its docstring, and the corpus."""
    relevant = {}
    for function in functions:
        relevant.setdefault(function.summary, []).append(function.name)
    queries = DataLoader(list(relevant.items()), batch_size, collate_fn=collate_queries)
    corpus = [{"name": function.name, "code": function.code} for function in functions]
    return queries, DataLoader(corpus, batch_size)


def collate_queries(samples):
    queries, relevant = zip(*samples, strict=True)
    return {"query": queries, "relevant": list(relevant)}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--devices", type=int, help="ranks (default: all GPUs, or 2 CPUs)")
    parser.add_argument("--pairs", type=int, default=1280, help="how many to train on")
    parser.add_argument("--corpus", type=int, default=800, help="how many held-out functions")
    parser.add_argument("--batch", type=int, default=64, help="pairs a step, over all ranks")
    parser.add_argument("--no-mining", action="store_true", help="take neighbours as negatives")
    parser.add_argument("--output", default="code_embeddings.parquet")
    args = parser.parse_args()
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0

    L.seed_everything(0, verbose=False)
    trainer = L.Trainer(
        accelerator="cuda" if gpus else "cpu",
        devices=args.devices or gpus or 2,
        strategy=GatherDDPStrategy(),
        callbacks=[GatherPredictionWriter(args.output)],
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
    )
    batch_size = max(2, args.batch // trainer.world_size)
    training = stdlib_functions.load(args.pairs, held_out=False)
    queries, corpus = evaluation_loaders(
        stdlib_functions.load(args.corpus, held_out=True), batch_size
    )

    model = CodeSearch(args.model, training, batch_size, mining=not args.no_mining)
    before = trainer.test(model, [queries, corpus], verbose=False)[0]["ndcg@10"]
    trainer.fit(model)
    after = trainer.test(model, [queries, corpus], verbose=False)[0]["ndcg@10"]
    trainer.predict(model, corpus, return_predictions=False)
    if trainer.is_global_zero:
        print(f"nDCG@10 before: {before:.3f}\nnDCG@10 after: {after:.3f}")
        print(f"Saved the embeddings of {len(corpus.dataset)} functions to {args.output}")


if __name__ == "__main__":
    main()
