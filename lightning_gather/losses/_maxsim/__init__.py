"""The loss of late-interaction retrievers, such as ColBERT and ColPali.

Documents hold most of the tokens, so they stay on their ranks and the queries travel. Each rank
scores all queries against its own documents, and the ranks join each query's softmax.
"""

from lightning_gather.losses._maxsim._loss import MaxSimLoss, maxsim_loss

__all__ = ["MaxSimLoss", "maxsim_loss"]
