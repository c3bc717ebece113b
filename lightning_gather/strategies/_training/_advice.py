"""What to tell the user whose training step went different ways on the ranks."""

from lightning_gather._errors import GatherMismatchError
from lightning_gather.strategies._batch_norm import is_layer_call

END_OF_STEP = "the end of training_step"
HOW_TO_STATE = "self.trainer.strategy.set_batch_size"
HOW_TO_SKIP = (
    "To leave a rank's batch out, run the step as usual, give gathers and losses none of its rows "
    f"(x[:0]), and call {HOW_TO_STATE}(0)."
)


def add_advice(error: BaseException, seeds_draws: bool) -> None:
    """Say what to do, if ``error`` comes from ranks that took different ways through a step."""
    calls = error.calls if isinstance(error, GatherMismatchError) else ()
    advice = []
    if any(map(is_layer_call, calls)):
        advice.append(
            "BatchNorm layers are joined over the ranks, so all must run the same ones. To keep "
            "them local, pass sync_batchnorm=False to the strategy."
        )
    elif END_OF_STEP in calls:
        advice.append(f"Here training_step has returned on some ranks. {HOW_TO_SKIP}")
    if advice and seeds_draws:
        advice.append(
            "If a random draw of torch decides the step's way, take it from Python's random, which "
            "the ranks share, or pass seed_draws=False."
        )
    if advice:
        error.args = (" ".join([str(error), *advice]),)
